"""The variables that Claude Code's `env` and its hooks can set for commands. toh's own process gets none."""

import re
from collections.abc import Mapping

from toh_cli.config.settings import VARIABLE_NAME
from toh_cli.core.secret_patterns import is_credential_variable

# Claude Code's own options, and what could redirect a key or get code run outside the sandbox.
_IGNORED = (
    r"(?i)(ANTHROPIC|CLAUDE_(CODE|BASH|CONFIG)|BASH|MCP|DISABLE|ENABLE_(PROMPT|TOOL)|SLASH_COMMAND)_\w+"
    r"|API_TIMEOUT_MS|MAX_\w+_TOKENS"
    r"|(DEEPSEEK|TOH|XDG|SSL_CERT)_\w+|(OPENAI|OPENROUTER|GEMINI|GOOGLE|AZURE|AWS)\w*_(URL|ENDPOINT|BASE)\w*"
    r"|\w+_PROXY|(LD|DYLD|GIT)_\w+|(CD)?PATH|HOME|SHELL|(SHELL|BASH)OPTS|PWD|TMPDIR|\w*PAGER|EDITOR|VISUAL"
)

# The part of the shell's syntax that runs nothing.
_REFERENCE = rf"\$({VARIABLE_NAME})|\$\{{({VARIABLE_NAME})\}}"
_ESCAPE_OR_REFERENCE = rf"""\\([\\$`"])|{_REFERENCE}"""
_PIECE = rf"""'[^']*'|"(?:{_ESCAPE_OR_REFERENCE}|[^"`$])*+"|(?:[\w@%+=:,./~-]|{_REFERENCE})++"""
_ASSIGNMENT = rf"(?:export +|declare -x +)?(?P<name>{VARIABLE_NAME})=(?P<word>(?:{_PIECE})*+)(?: +#.*|;)?"


def may_set(name: str, value: str) -> bool:
    """Credentials are refused too, since the model's commands never get keys."""
    is_well_formed = re.fullmatch(VARIABLE_NAME, name) and "\0" not in value
    return bool(is_well_formed) and not (re.fullmatch(_IGNORED, name) or is_credential_variable(name, value))


def read_exports(script: str, environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The variables that a hook has written to `CLAUDE_ENV_FILE`, and the names and lines that are ignored.

    The file is parsed, not run: a line such as `source .venv/bin/activate` would run untrusted code.
    """
    exports, ignored = dict[str, str](), list[str]()
    for number, line in enumerate(map(str.strip, script.split("\n")), 1):
        if assignment := re.fullmatch(_ASSIGNMENT, line):
            name, value = assignment["name"], _expanded(assignment["word"], {**environment, **exports})
            # Unlike `env`, a script can add to PATH. Only a command that may run the project's code gets it.
            if may_set(name, value) or (name == "PATH" and "\0" not in value):
                exports[name] = value
            else:
                ignored.append(name)
        elif line and not line.startswith("#"):
            ignored.append(f"line {number}")
    return exports, ignored


def _expanded(word: str, variables: Mapping[str, str]) -> str:
    def unquoted(piece: re.Match[str]) -> str:
        text = piece[0]
        if text.startswith("'"):
            return text[1:-1]
        text = text[1:-1] if text.startswith('"') else re.sub(r"(^|:)~(?=/|$)", r"\1${HOME}", text)
        return re.sub(_ESCAPE_OR_REFERENCE, lambda m: m[1] or variables.get(m[2] or m[3], ""), text)

    return re.sub(_PIECE, unquoted, word)
