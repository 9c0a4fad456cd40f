"""The built-in slash commands, in the order in which they are listed.

Each names its function as MODULE.FUNCTION, and the module is imported when it is first used.
"""

from functools import partial
from importlib import import_module

from toh_cli.core.commands import BTW, PLAN, REVIEW
from toh_cli.tui.chat import Chat, SlashCommand

_REPLACEABLE = ("init", "plan", "btw", "jobs", "background", "review")


def _now(usage: str, function: str, summary: str, *aliases: str, between_turns: bool = False) -> SlashCommand:
    name, _, argument = usage.partition(" ")
    run = partial(_call, function)
    return SlashCommand(name, summary, run, argument, aliases, between_turns, name in _REPLACEABLE)


_queued = partial(_now, between_turns=True)


async def _call(function: str, chat: Chat, typed: str) -> None:
    module, name = function.split(".")
    await getattr(import_module(f"{__name__}.{module}"), name)(chat, typed)


COMMANDS = (
    _queued("model [search]", "setup.model", "Choose the model", "models"),
    _queued("refresh", "models.refresh_models", "Refresh the model catalog"),
    _queued(
        "providers [name]",
        "providers.providers",
        "Add, change, test and import providers",
        "provider",
    ),
    _queued("login [provider]", "setup.login", "Give a provider its key, or sign in"),
    _queued("logout [provider]", "providers.logout", "Delete a stored key, or sign out"),
    _queued("setup", "setup.setup", "Connect a provider", "connect"),
    _queued("thinking [level]", "conversation.thinking", "Set the thinking level", "think", "effort"),
    _now("mode [mode]", "conversation.mode", "Choose what runs without asking", "approvals"),
    _now("permissions [search]", "conversation.permissions", "List and remove permission rules"),
    _now("add-dir <folder>", "conversation.add_dir", "Make a folder part of the workspace"),
    _now("context", "conversation.context", "Show what fills the context window", "usage", "cost", "status"),
    _queued("compact [focus]", "conversation.compact", "Summarise to free context", "summarize"),
    _queued("retry", "conversation.retry", "Retry a failed or interrupted turn"),
    _queued("init", "conversation.init", "Have the model write this project's AGENTS.md"),
    _queued("trust", "conversation.review_trust", "Review what waits for trust"),
    _queued(f"plan {PLAN.argument_hint}", "conversation.plan", PLAN.description),
    _now(f"btw {BTW.argument_hint}", "jobs.btw", BTW.description),
    _now("jobs", "jobs.jobs", "Show and stop jobs and subagents", "ps"),
    _now("background", "jobs.background", "Make the running command a job", "bg"),
    _now("skills", "conversation.skills", "Show the skills and commands, and their files"),
    _now("agents", "conversation.agents", "Show the subagents and instruction files", "memory"),
    _now("hooks", "conversation.hooks", "Show the hooks, and their files"),
    _now("mcp", "conversation.mcp", "Show the MCP servers, with their files and tools"),
    _queued("check [command|off]", "conversation.check", "Set a command that must pass"),
    _queued("attempts [n|off] [task]", "conversation.attempts", "Try a task several times at once"),
    _queued("new", "sessions.new", "Start a new session", "clear", "reset"),
    _queued("resume [search]", "sessions.resume", "Resume a session", "sessions", "continue"),
    _queued("fork [title]", "sessions.fork", "Continue in a copy", "branch"),
    _now("rename [title]", "sessions.rename", "Give this session a title", "name", "title"),
    _now("copy [code|n]", "sessions.copy", "Copy the last reply, or one code block"),
    _now("export [file]", "sessions.export", "Save the session as .md, .json or .html", "save"),
    _now("diff [last]", "review.diff", "Review what this session changed", "changes"),
    _queued("undo", "changes.undo_turn", "Undo the last turn's file changes"),
    _queued("redo", "changes.redo_turn", "Redo what was undone"),
    _queued("checkpoints", "changes.checkpoints", "Restore earlier versions of files"),
    _queued("rewind", "changes.rewind", "Go back to an earlier prompt", "back"),
    _queued("tree [search]", "changes.tree", "Show the branches, and switch to one"),
    _queued(f"review {REVIEW.argument_hint}", "review.review", REVIEW.description),
    _queued("worktree [name]", "sessions.worktree", "Continue in a git worktree"),
    _now("enhance [prompt]", "view.enhance", "Have the model rewrite a draft prompt", "improve"),
    _now("history [search]", "view.history", "Search your earlier prompts"),
    _now("editor", "view.editor", "Write the prompt in $EDITOR", "edit"),
    _now("find [text]", "view.find", "Find text in the conversation", "search"),
    _now("expand", "view.expand", "Expand or collapse reasoning, output and diffs"),
    _now("print", "view.print_transcript", "Print the conversation to the scrollback", "transcript"),
    _now("theme [name]", "view.theme", "Choose the colours", "themes"),
    _now("mouse", "view.mouse", "Turn mouse capture on or off"),
    _now("palette", "view.palette", "Search all commands", "commands"),
    _now("keys", "view.keys", "Show the keys", "hotkeys", "shortcuts"),
    _now("help", "view.help", "Show the commands and keys", "?"),
    _now("quit", "view.quit", "Quit toh", "exit", "q"),
)
