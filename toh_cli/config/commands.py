"""A command or skill in use: its body as a template, and what in it needs trust."""

import re
import shlex
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from toh_cli.config.claude_rules import read_rule
from toh_cli.config.inventory import Item, State
from toh_cli.config.resources import CustomCommand, Resource, Resources, Skill, Subagent, model_family
from toh_cli.config.trust import Origin, Program, TrustItem, untrusted

# A shell command in a body: a fenced ```! block, or an inline !`command`.
_SHELL = r"(?m)^[ \t]*```![ \t]*\n((?s:.*?))\n[ \t]*```[ \t]*$|(?<!\S)!`([^`\n]+)`"
# `$1.50` and `$5k` are prices. Names are ASCII, since Chinese and Japanese put no space after one.
_PLACEHOLDER = (
    r"(?a)(?<!\\)(\\*)\$(\{CLAUDE_[A-Z_]+\}|ARGUMENTS(?:\[\d+\])?|\d++(?![A-Za-z]|[.,]\d)|[A-Za-z_]\w*)"
)
_AWK_PROGRAM = r"awk\b[^\n|`]{0,200}?('[^'\n]{0,200}(?:\{[^']{0,2000}\}|\$\d+ ?[<>=!~])[^'\n]{0,200}')"
_QUOTED = r"""(?s)\\.|"(?:\\.|[^"\\])*"|'[^']*'|(["'])"""  # The group is a quote that is still open.
_TYPED_WORD = r"""(?s)(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|[^ \t\r\n])+[ \t\r\n]*"""  # With the blanks after it.
_INERT = r"[\w@%+=:,./ -]*"  # A value that the shell cannot take for code.

_COMMON_FIELDS = ("name", "description", "when_to_use", "model")


class Piece(NamedTuple):
    text: str
    is_shell: bool = False  # If so, the command's output replaces it.
    written: str = ""  # The shell command with its delimiters, as in the file.


def split_body(body: str) -> Iterator[Piece]:
    end = 0
    for match in re.finditer(_SHELL, body) if "!`" in body or "`!" in body else ():
        yield from (Piece(body[end : match.start()]), Piece(match[1] or match[2] or "", True, match[0]))
        end = match.end()
    yield Piece(body[end:])


def fill_in(body: str, arguments: str, names: Sequence[str], variables: Mapping[str, str]) -> list[Piece]:
    """`names` names the positional arguments. Arguments that no placeholder uses are appended to the body."""
    try:
        words, typed = shlex.split(arguments), re.findall(_TYPED_WORD, arguments)
    except ValueError:  # An apostrophe in ordinary prose.
        words, typed = arguments.split(), re.findall(r"\S+\s*", arguments)
    pieces = [(piece, list(_placeholders(piece.text))) for piece in split_body(body)]
    used = {match[2] for _, matches in pieces for match in matches if len(match[1]) != 1}
    first = 0 if used & {"0", "ARGUMENTS[0]"} else 1
    positions = {
        **{name: n for n, name in enumerate(names)},
        **{f"ARGUMENTS[{n}]": n for n in range(len(words))},
        **{str(first + n): n for n in range(len(words))},
    }
    given = {
        "ARGUMENTS": arguments,
        **dict(word.split("=", 1) for word in words if re.match(r"[A-Z][A-Z\d_]*=", word)),  # As in codex.
        **{name: words[n] if n < len(words) else "" for name, n in positions.items()},
    }
    values = given | {f"{{{name}}}": value for name, value in variables.items()}
    filled = [piece._replace(text=_filled(piece, matches, values)) for piece, matches in pieces]
    last = max((n for name, n in positions.items() if name in used), default=-1)
    assigned = tuple(f"{name}=" for name in used)
    unplaced = (typed[n] for n, word in enumerate(words) if n > last and not word.startswith(assigned))
    rest = arguments if used.isdisjoint(given) else "".join(unplaced).rstrip()
    return [*filled, Piece(f"\n\n{rest}")] if rest and "ARGUMENTS" not in used else filled


def _placeholders(text: str) -> Iterator[re.Match[str]]:
    """The placeholders in `text`, except a `$1` or the like that belongs to an awk program."""
    programs = [range(*match.span(1)) for match in re.finditer(_AWK_PROGRAM, text)]
    for match in re.finditer(_PLACEHOLDER, text):
        if not (match[2].isdigit() and not match[1] and any(match.start() in each for each in programs)):
            yield match


def _filled(piece: Piece, matches: list[re.Match[str]], values: Mapping[str, str]) -> str:
    """In a shell command, a value that the shell could take for code reaches it through a variable."""
    assignments, text, end = "", "", 0
    for n, match in enumerate(matches):
        backslashes, name = match.groups()
        text, end = text + piece.text[end : match.start()], match.end()
        if backslashes == "\\" and (name in values or re.match(r"\d|ARGUMENTS", name)):
            text += f"${name}"
        elif name not in values:
            text += match[0]
        elif not piece.is_shell or re.fullmatch(_INERT, values[name]):
            text += backslashes + values[name]
        else:
            assignments += f"arg{n}={shlex.quote(values[name])}; "
            open_quote = next(filter(None, re.findall(_QUOTED, text)), "")
            text += f'{backslashes}{open_quote}"$arg{n}"{open_quote}'
    return assignments + text + piece.text[end:]


def trust_items(resource: Resource, root: Path) -> list[TrustItem]:
    return [*_model_items(resource), *_command_items(resource, root)]


def is_model_trusted(resource: Resource, root: Path) -> bool:
    return not untrusted(root, _model_items(resource))


def may_run_and_allow(command: CustomCommand, root: Path) -> bool:
    return not untrusted(root, list(_command_items(command, root)))


def allow_rules(command: CustomCommand, root: Path) -> dict[str, str]:
    """Each entry of `allowed-tools` as one of toh's rules, or empty where there is no such rule."""
    return {
        entry: read_rule(_with_folders(entry, command, root), "allow", command.project(root), root).converted
        for entry in command.front.items("allowed-tools") or ()
    }


def resource_items(resources: Resources) -> list[Item]:
    root, in_force = resources.root, resources.in_force()
    needed = [trust_items(each, root) for each in in_force]
    waiting = set(untrusted(root, [item for items in needed for item in items]))
    listed = []
    for each, items in zip(in_force, needed, strict=True):
        parts = dict.fromkeys(_describe(item) for item in items if item in waiting)
        state: State = "untrusted" if parts else "loaded"
        reason = "; ".join(filter(None, (" and ".join(parts), *_remarks(each, resources.skills))))
        listed.append(Item(each.kind, each.name, each.path, state, reason, _ignored(each, root)))
    return [*listed, *resources.left_out, *resources.passed_over]


def _model_items(resource: Resource) -> list[TrustItem]:
    """Naming a model needs trust, as it decides where code is sent. An alias keeps the session's vendor."""
    is_unused = isinstance(resource, CustomCommand) and not resource.is_for_user
    if is_unused or not (resource.source.project and resource.model) or model_family(resource.model):
        return []
    who = f"subagent {resource.name}" if resource.kind == "subagent" else f"command /{resource.name}"
    ask = f"let the {who} send your prompts and code to {resource.model}"
    return [TrustItem(resource.path, resource.model, (ask,), "model")]


def _command_items(command: Resource, root: Path) -> Iterator[TrustItem]:
    if not (isinstance(command, CustomCommand) and command.is_for_user):
        return
    if command.source.is_native and not command.source.project:
        return
    body, name = command.body, f"/{command.name}"
    lines = [piece.text for piece in split_body(body) if piece.is_shell]
    asks = [f"run `{line}` for {name}" for line in lines]
    if rules := ", ".join(dict.fromkeys(filter(None, allow_rules(command, root).values()))):
        asks.append(f"allow {rules} without asking during {name}")
    if asks:
        # The body decides what is done with the rules, so trust covers it too.
        content = "\n".join([*(command.front.items("allowed-tools") or ()), "---", body])
        yield TrustItem(command.path, content, tuple(asks), "commands")
    origin: Origin = "project" if command.source.project else "user"
    for line in lines:
        program = Program(_with_folders(line, command, root), root, command.project(root), name, origin)
        yield from program.trust_items()


def _with_folders(text: str, command: CustomCommand, root: Path) -> str:
    for name, value in command.variables(root).items():
        text = text.replace(f"${{{name}}}", value)
    return text


def _describe(item: TrustItem) -> str:
    return {"model": "its model", "commands": "what it runs or allows"}.get(item.part, item.path.name)


def _remarks(each: Resource, skills: Container[str]) -> Iterator[str]:
    if isinstance(each, Skill) and not each.is_for_model:
        yield "hidden from the model"
    if isinstance(each, CustomCommand) and not each.is_for_user:
        yield "not a command"
    if model_family(each.model):
        yield f"uses {each.model} if the provider has it"
    if isinstance(each, Subagent):
        yield from (f"there is no skill {n}" for n in each.front.items("skills") or () if n not in skills)


def _ignored(each: Resource, root: Path) -> tuple[str, ...]:
    known, unknown = [*_COMMON_FIELDS, *each.keys], list[str]()
    if isinstance(each, CustomCommand):
        unknown += (f"allowed-tools: {entry}" for entry, rule in allow_rules(each, root).items() if not rule)
    elif isinstance(each, Subagent):
        known += ("permissionMode", "sandbox_mode") if each.only_reads else ()
        unknown += (f"tools: {entry}" for entry in each.limits(root).unknown)
    return (*each.front.keys_other_than(*known), *unknown)
