"""How other agents spell their tools and arguments. Models have learned those, and the meaning is clear."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from toh_cli.core.messages import Json, ToolCall, as_text

MCP_CALL = "mcp_call"

# Other agents' names for each tool and argument, in lower case and without underscores.
_TOOLS = {
    "read": "read readfile view ls listdir listdirectory",
    "write": "write writefile createfile",
    "edit": "edit editfile multiedit",
    "bash": "bash shell shellcommand execcommand runshellcommand",
    "job": "job joboutput jobkill bashoutput killshell writestdin",
    "grep": "grep",
    "find": "find glob",
    "task": "task subagent agent",
    "web_search": "websearch",
    "web_fetch": "webfetch",
    "str_replace_editor": "strreplaceeditor strreplacebasededittool",
    "apply_patch": "applypatch",
    "exit_plan_mode": "exitplanmode",
    "ask_user_question": "askuserquestion requestuserinput",
}
_ARGUMENTS = {
    "path": "filepath filename file absolutepath dirpath targetfile",
    "old_text": "oldstring oldstr",
    "new_text": "newstring newstr inserttext",
    "content": "contents filetext",
    "command": "cmd",
    "background": "runinbackground",
    "interactive": "tty",
    "unsandboxed": "dangerouslydisablesandbox withescalatedpermissions",
    "timeout": "timeoutms",
    "workdir": "cwd workingdirectory",
    "id": "jobid bashid shellid sessionid",
    "pattern": "query regex globpattern",
    "glob": "include",
    "ignore_case": "-i caseinsensitive",
    "context": "-a -b -c",
    "agent": "subagenttype",
    "input": "patch patchtext chars",
}
# Dropped arguments: labels, and options that only ask for less output or for what a result has anyway.
_IGNORED = """
    description explanation justification reason -n outputmode limit headlimit maxoutputtokens yieldtimems
    login prefixrule
"""
# Options that toh lacks, each with the value that matches what toh does anyway. These are dropped too.
_DEFAULTS = (
    *(("subagent_type", "general-purpose"), ("sandbox_permissions", "use_default"), ("shell", "bash")),
    *(("multiline", False), ("literal", False), ("case_sensitive", True)),
)
# For the `type` of Claude Code's Grep.
_FILE_TYPES = {"js": "js,jsx,mjs,cjs", "ts": "ts,tsx,mts,cts", "c": "c,h", "rust": "rs", "yaml": "yaml,yml"}
_FILE_TYPES |= {name: name for name in ("go", "java", "json", "md", "php", "py", "swift", "toml")}
_WAIT_SECONDS = 60  # For `wait: true`.
# Codex's models run `apply_patch` as if it were a program. The patch is quoted, or in a here-document.
_PATCH_COMMAND = r"""(?sx)
    \s* (?: cd[ ]+ (['"]?) (?P<folder>[\w./@ -]+?) \1 [ ]*&&[ ]* )? apply_?patch [ ]*
    (?: <<-?[ ]* (['"]?) (\w+) \3 [ ]*\n (?P<document>.*?) \n\4 (?=\n|\Z) | (?P<quoted>'(?:[^']|'"'"')*+') )
"""


def respell(call: ToolCall, schemas: Mapping[str, Json]) -> ToolCall:
    """`call` in toh's own spelling, given each tool's schema. What is unclear is left to be refused."""
    if (inner := forwarded(call)).name in schemas:
        call = inner
    name = call.name if call.name in schemas else _own_name(call.name)
    if name not in schemas or (given := decode_arguments(call)) is None:
        return call
    arguments = given
    if name in _TOOLS:
        arguments = _renamed(_in_own_units(call.name, given), schemas[name])
        arguments = {key: _from_list(name, key, value) for key, value in arguments.items()}
    # `_fitted` would turn a list of paths or globs into JSON text, which would match nothing.
    kept = {key: arguments[key] for key in ("path", "glob", "pattern") if name in _TOOLS and key in arguments}
    arguments = _fitted(arguments, schemas[name] | {"type": "object"}) | kept
    if name == "bash" and "apply_patch" in schemas and (patch := _patch_in(arguments)):
        name, arguments = "apply_patch", {"input": patch}
    if name == "edit" and _is_list_of(arguments.get("edits"), dict):
        arguments["edits"] = [_renamed(edit, schemas[name]) for edit in arguments["edits"]]
    if name == "ask_user_question" and _is_list_of(arguments.get("questions"), dict):
        schema = schemas[name]["properties"].get("questions", {}).get("items", {})
        if "properties" in schema:  # A program can have a tool of its own by this name.
            arguments["questions"] = [_renamed(question, schema) for question in arguments["questions"]]
    if (name, arguments) == (call.name, call.parsed_arguments()):
        return call
    return ToolCall(call.id, name, as_text(arguments), call.native)


def forwarded(call: ToolCall) -> ToolCall:
    """The call of an MCP tool that `mcp_call` stands for. Any other call is left as it is."""
    given = (decode_arguments(call) or {}) if call.name == MCP_CALL else {}
    if not str(given.get("name")).startswith("mcp__") or given.keys() - {"name", "arguments"}:
        return call
    return ToolCall(call.id, given["name"], as_text(given.get("arguments") or {}), call.native)


def decode_arguments(call: ToolCall) -> Json | None:
    """The arguments, or None if they are not an object. They may be encoded twice, or be a bare patch."""
    given = decoded_json(decoded_json(call.arguments or "{}"))
    if isinstance(given, str) and given.lstrip().startswith("*** Begin Patch"):
        return {"input": given}
    return given if isinstance(given, dict) else None


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def _own_name(tool: str) -> str:
    return next((own for own, others in _TOOLS.items() if _plain(tool) in others.split()), "")


def _synonyms(argument: str) -> list[str]:
    """All names for `argument`, in both directions, since `str_replace_editor` has another vendor's."""
    groups = ([_plain(own), *others.split()] for own, others in _ARGUMENTS.items())
    return [_plain(argument), *next((group for group in groups if _plain(argument) in group), ())]


def _in_own_units(tool: str, given: Json) -> Json:
    """Convert units and values to toh's, and add what the tool's name implies, as `KillShell` does `stop`."""
    arguments = dict(given)
    for name, value in given.items():
        is_in_ms = _plain(name) == "timeoutms" or (tool, name) == ("Bash", "timeout")
        number = decoded_json(value) if is_in_ms else None
        if isinstance(number, int | float) and (number >= 1000 or name != "timeout"):
            arguments[name] = number / 1000
        elif (name, value) in _DEFAULTS:
            del arguments[name]
        elif (_plain(tool), name) == ("grep", "type") and str(value) in _FILE_TYPES and "glob" not in given:
            arguments["glob"] = f"*.{{{_FILE_TYPES[arguments.pop(name)]}}}"
    if isinstance(wait := arguments.get("wait"), bool):
        seconds = arguments.pop("timeout_ms", None) or _WAIT_SECONDS
        arguments["wait"] = seconds if wait else 0
    return arguments | {"stop": True} if "kill" in tool.lower() else arguments


def _renamed(given: Json, schema: Json) -> Json:
    properties = {_plain(name): name for name in schema["properties"]}
    arguments = {name: value for name, value in given.items() if name in schema["properties"]}
    for name, value in given.items():
        if name in schema["properties"] or value is None or _plain(name) in _IGNORED.split():
            continue
        own = next((properties[each] for each in _synonyms(name) if each in properties), name)
        earlier = arguments.get(own)
        if own == "context" and isinstance(value, int) and isinstance(earlier, int):
            arguments[own] = max(earlier, value)
        else:  # A second, different value keeps its unknown name, so that the call is refused.
            arguments[own if earlier in (None, value) else name] = value
    return arguments


def _from_list(tool: str, argument: str, value: Any) -> Any:
    """One value in place of a list of words, globs or paths, and the reverse for a lone edit."""
    if argument == "edits" and isinstance(edit := decoded_json(value), dict):
        return [edit]
    if not (value and _is_list_of(value, str)):
        return value
    if (tool, argument) == ("bash", "command"):
        is_shell_call = len(value) == 3 and value[0] in ("bash", "sh") and value[1] in ("-c", "-lc")
        return value[-1] if is_shell_call or len(value) == 1 else shlex.join(value)
    is_glob = argument == "glob" or (tool, argument) == ("find", "pattern")
    return ",".join(value) if is_glob or (argument == "path" and len(value) == 1) else value


def _patch_in(arguments: Json) -> str:
    """The patch that a command consists of, with its paths from the workspace; empty if none."""
    command, workdir = arguments.get("command"), arguments.get("workdir") or ""
    if not (isinstance(command, str) and isinstance(workdir, str) and "*** Begin Patch" in command):
        return ""
    match = re.match(_PATCH_COMMAND, command)
    if not match or command[match.end() :].strip() or arguments.keys() - {"command", "workdir", "timeout"}:
        return ""
    patch = match["document"] or shlex.split(match["quoted"] or "''")[0]
    folder = os.path.join(workdir, match["folder"] or "")
    path_line = r"(?m)^(\*\*\* (?:\w+ File|Move to): *)(.*)"
    return re.sub(path_line, lambda line: line[1] + os.path.join(folder, line[2]), patch)


def _fitted(value: Any, schema: Any) -> Any:
    """`value` with JSON text decoded to an object or a list, or the reverse, wherever `schema` wants that."""
    types = _types_of(schema)
    if isinstance(value, str) and "string" not in types:
        value = decoded if _json_type(decoded := decoded_json(value)) in types else value
    if _json_type(value) and types - {"null"} == {"string"}:
        return msgspec.json.format(as_text(value))
    match value, schema:
        case dict(), {"properties": dict(properties)}:
            return {name: _fitted(each, properties.get(name)) for name, each in value.items()}
        case list(), {"items": items}:
            return [_fitted(each, items) for each in value]
    return value


def _types_of(schema: object) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    types = set(map(str, declared if isinstance(declared, list) else [declared]))
    types |= {"object"} if "$ref" in schema else set()
    return set().union(*map(_types_of, options)) if isinstance(options, list) else types


def _json_type(value: object) -> str:
    return "object" if isinstance(value, dict) else "array" if isinstance(value, list) else ""


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def decoded_json(value: Any) -> Any:
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        return msgspec.json.decode(value) if isinstance(value, str) else value
    return value
