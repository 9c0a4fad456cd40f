"""Claude Code's permission rules, such as `Bash(npm test *)`, and what they are in toh's syntax."""

import os
import re
from pathlib import Path
from typing import Literal

from msgspec import Struct

from toh_cli.config.settings import is_literal_key, looks_like_key
from toh_cli.core.shell_syntax import UNKNOWN, parse_command

Effect = Literal["allow", "ask", "deny"]

_FORMER_NAMES = {"Task": "Agent"}
_READING, _EDITING = ("Read", "Grep", "Glob"), ("Edit", "Write", "MultiEdit", "NotebookEdit")
_BASH_OPTION = r"(run_in_background|dangerouslyDisableSandbox|timeout) *:.*"


class ClaudeRule(Struct, frozen=True):
    text: str  # As it was written.
    effect: Effect
    tool: str  # May hold `*`. Empty if the text is not a rule.
    specifier: str = ""  # The text between the parentheses.
    converted: str = ""  # The same rule in toh's syntax. Empty if toh has no equivalent.


def read_rule(text: str, effect: Effect, folder: Path, root: Path) -> ClaudeRule:
    """`folder` is the project, or the folder of the user's file. Converted paths are relative to `root`."""
    if "\0" in text or not (found := re.fullmatch(r"(?s)\s*([\w*.-]+)\s*(?:\((.*)\))?\s*", text)):
        return ClaudeRule(text, effect, "")
    tool, specifier = _FORMER_NAMES.get(found[1], found[1]), (found[2] or "").strip()
    if effect != "allow" and tool.title() in ("Bash", *_READING, *_EDITING):  # toh's rules are lower case.
        tool = tool.title()
    specifier = "" if specifier == "*" else specifier
    if tool == "Bash":
        specifier = re.sub(r":\*$", " *", specifier.replace("\xa0", " "))  # Web pages give no-break spaces.
        converted = _command_rule(specifier, effect)
    elif tool in _READING + _EDITING and (specifier or tool in ("Read", "Edit") or effect == "allow"):
        pattern = _path_pattern(specifier, effect, folder, root) if specifier else "*"
        converted = f"{'read' if tool in _READING else 'edit'}:{pattern}"
    elif tool == "WebFetch" and (host := re.fullmatch(r"(?:domain: *([\w*.-]*[\w*])\.?)?", specifier)):
        converted = f"web_fetch:{(host[1] or '*').lower()}"
    elif tool.startswith("mcp__") and not specifier:
        converted = "" if effect == "allow" and "*" in tool.split("__")[1] else tool
    else:
        converted = ""
    is_wider = effect == "allow" and tool == "NotebookEdit"  # toh's rule would open every kind of file.
    return ClaudeRule(text, effect, tool, specifier, "" if is_wider else converted)


def holds_key(rule: str) -> bool:
    """Claude Code saves an approved command whole, with any key in it."""
    assignments = re.findall(r"([\w-]+)=([^\s$*]+)", rule)
    return looks_like_key(rule) or any(is_literal_key(*each) for each in assignments)


def _command_rule(pattern: str, effect: Effect) -> str:
    """toh matches a command word by word, so it cannot express a deny or ask rule about the raw text."""
    if not pattern:
        return "bash:*"
    if re.fullmatch(_BASH_OPTION, pattern) or not (commands := parse_command(pattern)):
        return ""
    is_about_text = any(
        each.redirects or re.match(r"\*.", each.words[0].text) or any(UNKNOWN in w.text for w in each.words)
        for each in commands
    )
    return "" if is_about_text and effect != "allow" else f"bash:{pattern}"


def _path_pattern(pattern: str, effect: Effect, folder: Path, root: Path) -> str:
    """Convert a gitignore-style pattern: `//` starts at the system's root, `~/` at home, `/` at `folder`."""
    pattern = pattern.replace("\\[", "[[]").replace("\\]", "]")
    if pattern.startswith(("//", "~/")):
        return pattern.removeprefix("/")
    # To deny or ask, `secrets/**` also means such a folder at any depth.
    name = pattern if effect == "allow" else pattern.removesuffix("/**") or pattern
    if "/" not in (name := name.rstrip("/") or name) and name not in (".", ".."):
        return f"**/{name}"
    if root.is_relative_to(folder):
        start = os.path.relpath(folder, root)
    else:
        start = str(folder) if pattern[0] == "/" else ""
    relative = os.path.normpath(os.path.join(start, pattern.lstrip("/")))
    if effect == "allow" and "/" not in relative and "*" in relative.replace("**", ""):
        return f"{root}/{relative}"  # Without a slash, the pattern would match at any depth.
    return f"./{relative}" if relative.startswith("~") else relative
