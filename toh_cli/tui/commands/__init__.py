"""The built-in slash commands, in the order in which they are listed."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module

from toh_cli.core.commands import BTW, PLAN, REVIEW
from toh_cli.tui.chat import Chat, SlashCommand
from toh_cli.tui.commands import changes, conversation, jobs, review, screen, sessions

_Run = Callable[[Chat, str], Awaitable[None]]

_REPLACEABLE = ("init", "plan", "btw", "jobs", "background", "review")


def _command(usage: str, run: _Run, summary: str, *aliases: str, between_turns: bool = False) -> SlashCommand:
    name, _, argument = usage.partition(" ")
    return SlashCommand(name, summary, run, argument, aliases, between_turns, name in _REPLACEABLE)


_queued = partial(_command, between_turns=True)


def _setup(module: str, function: str) -> _Run:
    """A set-up screen is imported when it is first asked for."""
    return lambda chat, typed: getattr(import_module(f"toh_cli.tui.setup.{module}"), function)(chat, typed)


COMMANDS = (
    _queued("model [search]", _setup("starting", "model"), "Choose the model", "models"),
    _queued("refresh", _setup("models", "refresh_command"), "Refresh the model catalog"),
    _queued(
        "providers [name]",
        _setup("providers", "providers"),
        "Add, change, test and import providers",
        "provider",
    ),
    _queued("login [provider]", _setup("starting", "login"), "Give a provider its key, or sign in"),
    _queued("logout [provider]", _setup("providers", "logout"), "Delete a stored key, or sign out"),
    _queued("setup", _setup("starting", "setup"), "Connect a provider", "connect"),
    _queued("thinking [level]", conversation.thinking, "Set the thinking level", "think", "effort"),
    _command("mode [mode]", conversation.mode, "Choose what runs without asking", "approvals"),
    _command("permissions [search]", conversation.permissions, "List and remove permission rules"),
    _command("add-dir <folder>", conversation.add_dir, "Make a folder part of the workspace"),
    _command(
        "context", conversation.context, "Show what fills the context window", "usage", "cost", "status"
    ),
    _queued("compact [focus]", conversation.compact, "Summarise to free context", "summarize"),
    _queued("retry", lambda chat, _: chat.retry(), "Retry a failed or interrupted turn"),
    _queued("init", conversation.init, "Have the model write this project's AGENTS.md"),
    _queued("trust", conversation.review_trust, "Review what waits for trust"),
    _queued(f"plan {PLAN.argument_hint}", conversation.plan, PLAN.description),
    _command(f"btw {BTW.argument_hint}", jobs.btw, BTW.description),
    _command("jobs", jobs.jobs, "Show and stop jobs and subagents", "ps"),
    _command("background", jobs.background, "Make the running command a job", "bg"),
    _command("skills", conversation.skills, "Show the skills and commands, and their files"),
    _command("agents", conversation.agents, "Show the subagents and instruction files", "memory"),
    _command("hooks", conversation.hooks, "Show the hooks, and their files"),
    _command("mcp", conversation.mcp, "Show the MCP servers, with their files and tools"),
    _queued("check [command|off]", conversation.check, "Set a command that must pass"),
    _queued("attempts [n|off] [task]", conversation.attempts, "Try a task several times at once"),
    _queued("new", sessions.new, "Start a new session", "clear", "reset"),
    _queued("resume [search]", sessions.resume, "Resume a session", "sessions", "continue"),
    _queued("fork [title]", sessions.fork, "Continue in a copy", "branch"),
    _command("rename [title]", sessions.rename, "Give this session a title", "name", "title"),
    _command("copy [code|n]", sessions.copy, "Copy the last reply, or one code block"),
    _command("export [file]", sessions.export, "Save the session as .md, .json or .html", "save"),
    _command("diff [last]", review.diff, "Review what this session changed", "changes"),
    _queued("undo", changes.undo_turn, "Undo the last turn's file changes"),
    _queued("redo", changes.redo_turn, "Redo what was undone"),
    _queued("checkpoints", changes.checkpoints, "Restore earlier versions of files"),
    _queued("rewind", changes.rewind, "Go back to an earlier prompt", "back"),
    _queued("tree [search]", changes.tree, "Show the branches, and switch to one"),
    _queued(f"review {REVIEW.argument_hint}", review.review, REVIEW.description),
    _queued("worktree [name]", sessions.worktree, "Continue in a git worktree"),
    _command("enhance [prompt]", screen.enhance, "Have the model rewrite a draft prompt", "improve"),
    _command("history [search]", screen.history, "Search your earlier prompts"),
    _command("editor", screen.editor, "Write the prompt in $EDITOR", "edit"),
    _command("find [text]", screen.find, "Find text in the conversation", "search"),
    _command("expand", screen.expand, "Expand or collapse reasoning, output and diffs"),
    _command("print", screen.print_transcript, "Print the conversation to the scrollback", "transcript"),
    _command("theme [name]", screen.theme, "Choose the colours", "themes"),
    _command("mouse", screen.mouse, "Turn mouse capture on or off"),
    _command("palette", screen.palette, "Search all commands", "commands"),
    _command("keys", screen.keys, "Show the keys", "hotkeys", "shortcuts"),
    _command("help", screen.help, "Show the commands and keys", "?"),
    _command("quit", screen.quit, "Quit toh", "exit", "q"),
)
