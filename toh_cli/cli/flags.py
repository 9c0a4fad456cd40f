"""The commands, and the flags of `toh [chat]`, as data. A plain command line is read without Typer."""

from collections.abc import Sequence
from typing import Any, get_args

from msgspec import Struct

from toh_cli.core.options import Mode, Thinking, ToolSet

# Where each command's Typer app is: its module in `cli.commands`, and its name there.
COMMANDS = {
    "chat": ("chat", "app"),
    "resume": ("chat", "resume_app"),
    "review": ("chat", "review_app"),
    "login": ("providers", "login_app"),
    "logout": ("providers", "logout_app"),
    "models": ("models", "app"),
    "providers": ("providers", "app"),
    "refresh-catalog": ("models", "refresh_app"),
    "sessions": ("sessions", "app"),
    "undo": ("undo", "app"),
    "redo": ("undo", "redo_app"),
    "diff": ("undo", "diff_app"),
    "checkpoints": ("undo", "checkpoints_app"),
    "files": ("models", "files_app"),
    "mcp": ("config", "mcp_app"),
    "config": ("config", "app"),
    "doctor": ("config", "doctor_app"),
    "acp": ("chat", "acp_app"),
}

PICK_SESSION = "?"  # The value of a `--resume` that has none.


class Flag(Struct, frozen=True):
    spellings: str
    type: Any
    metavar: str
    help: str


# Keyed by `--help` panel, then by name. Most names are also options of `Agent`.
FLAGS = {
    "Model": {
        "provider": Flag("--provider", str, "NAME", "Provider name."),
        "model": Flag("--model -m", str, "ID", "PROVIDER/MODEL, or an id with --provider."),
        "fallback_model": Flag("--fallback-model", list[str], "P/M", "Take over when the model is down."),
        "thinking": Flag(
            "--thinking", Thinking, "LEVEL", "off, minimal, low, medium, high, xhigh, max, or omit."
        ),
        "system": Flag("--system", str, "TEXT", "Add this to the system prompt."),
        "tool_set": Flag("--tool-set", ToolSet, "SET", "standard (the default) or minimal."),
        "web_search": Flag("--web-search/--no-web-search", bool, "", "Let the model search the web."),
    },
    "Permissions": {
        "mode": Flag("--mode", Mode, "MODE", "read-only, ask (the default), auto or full."),
        "allow": Flag("--allow", list[str], "RULE", "Allow without asking, as in 'bash:pytest *'."),
        "deny": Flag("--deny", list[str], "RULE", "Forbid in every mode, as in 'bash:git push *'."),
        "add_dir": Flag("--add-dir", list[str], "DIR", "Make a folder part of the workspace."),
        "no_tools": Flag("--no-tools", bool, "", "Offer no tools but web search."),
    },
    "Session": {
        "cwd": Flag("--cwd -C", str, "DIR", "Start in this folder."),
        "worktree": Flag("--worktree", str, "NAME", "Work in a git worktree, on the branch toh/NAME."),
        "continue_": Flag("--continue -c", bool, "", "Continue this folder's newest session."),
        "resume": Flag("--resume -r", str, "ID", "Resume a session by id. Alone, pick one."),
        "no_session": Flag("--no-session", bool, "", "Store nothing of the conversation."),
        "keep_jobs": Flag("--keep-jobs", bool, "", "Leave background commands running at exit."),
    },
    "Checks": {
        "check": Flag("--check", str, "COMMAND", "The turn succeeds only once this passes."),
        "attempts": Flag("--attempts", int, "N", "Try N times at once, and apply the first that passes."),
        "attempt_model": Flag("--attempt-model", list[str], "P/M", "Another model for the attempts."),
    },
    "Limits": {
        "max_tokens": Flag("--max-tokens", int, "N", "Max output tokens for each step."),
        "max_steps": Flag("--max-steps", int, "N", "Max model calls for each turn."),
        "max_cost": Flag("--max-cost", float, "USD", "Max US dollars for each turn."),
    },
    "Input and output": {
        "attach": Flag("--attach -a", list[str], "FILE", "Attach an image, a text file or a PDF."),
        "no_stdin": Flag("--no-stdin", bool, "", "Do not read piped input."),
        "interactive": Flag("--interactive -i", bool, "", "Open the chat with the prompt."),
        "print": Flag("--print -p", bool, "", "Never open the chat."),
        "json": Flag("--json", bool, "", "Print one JSON object at the end."),
        "jsonl": Flag("--jsonl", bool, "", "Print one JSON event a line."),
        "schema": Flag("--schema", str, "FILE", "A JSON Schema for the answer."),
        "record": Flag("--record", str, "FILE", "Save the provider's replies."),
        "replay": Flag("--replay", str, "FILE", "Use saved replies, offline."),
    },
}


_BY_SPELLING = {
    spelling: (name, flag.type)
    for panel in FLAGS.values()
    for name, flag in panel.items()
    for spelling in flag.spellings.split()
}


def with_resume_value(args: Sequence[str]) -> list[str]:
    """Insert PICK_SESSION after a `--resume` that has no id, since Typer has no optional values."""
    at = 0
    while at < len(args) and args[at] != "--":
        name, kind = _BY_SPELLING.get(args[at], ("", bool))
        if name == "resume" and (at + 1 == len(args) or args[at + 1].startswith("-")):
            return [*args[: at + 1], PICK_SESSION, *args[at + 1 :]]
        at += 1 if kind is bool else 2
    return [*args]


def parse_plain(args: Sequence[str]) -> dict[str, Any] | None:
    """Parse `--flag value` pairs and one prompt. Returns None for any other line, which Typer then parses.

    Importing Typer takes a seventh of a one-shot turn.
    """
    values: dict[str, Any] = {}
    words = iter(args)
    for word in words:
        if word not in _BY_SPELLING:
            if word.startswith("-") or "prompt" in values:
                return None
            values["prompt"] = word
            continue
        name, kind = _BY_SPELLING[word]
        if kind is bool:
            values[name] = True
        elif (value := next(words, None)) is None:
            return None
        elif kind == list[str]:
            values.setdefault(name, []).append(value)
        elif kind is str or value in get_args(kind):
            values[name] = value
        else:
            return None
    return values
