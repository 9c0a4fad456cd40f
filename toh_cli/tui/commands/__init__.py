"""The built-in slash commands, in the order in which they are listed."""

from toh_cli.core.commands import BTW, PLAN, REVIEW
from toh_cli.tui import setup
from toh_cli.tui.chat import SlashCommand
from toh_cli.tui.commands import changes, conversation, jobs, review, screen, sessions

COMMANDS = (
    *setup.COMMANDS,
    SlashCommand(
        "thinking",
        "Set the thinking level",
        conversation.thinking,
        ("think", "effort"),
        "[level]",
        between_turns=True,
    ),
    SlashCommand("mode", "Choose what runs without asking", conversation.mode, ("approvals",), "[mode]"),
    SlashCommand(
        "permissions", "List and remove permission rules", conversation.permissions, argument="[search]"
    ),
    SlashCommand("add-dir", "Make a folder part of the workspace", conversation.add_dir, (), "<folder>"),
    SlashCommand(
        "context", "Show what fills the context window", conversation.context, ("usage", "cost", "status")
    ),
    SlashCommand(
        "compact",
        "Summarise to free context",
        conversation.compact,
        ("summarize",),
        "[focus]",
        between_turns=True,
    ),
    SlashCommand(
        "retry", "Retry a failed or interrupted turn", lambda chat, _: chat.retry(), between_turns=True
    ),
    SlashCommand(
        "init",
        "Have the model write this project's AGENTS.md",
        conversation.init,
        between_turns=True,
        is_replaceable=True,
    ),
    SlashCommand("trust", "Review what waits for trust", conversation.review_trust, between_turns=True),
    SlashCommand(
        PLAN.name,
        PLAN.description,
        conversation.plan,
        (),
        PLAN.argument_hint,
        between_turns=True,
        is_replaceable=True,
    ),
    SlashCommand(BTW.name, BTW.description, conversation.btw, (), BTW.argument_hint, is_replaceable=True),
    SlashCommand("jobs", "Show and stop jobs and subagents", jobs.jobs, ("ps",), is_replaceable=True),
    SlashCommand(
        "background", "Make the running command a job", jobs.background, ("bg",), is_replaceable=True
    ),
    SlashCommand("skills", "Show the skills and commands, and their files", conversation.skills),
    SlashCommand("agents", "Show the subagents and instruction files", conversation.agents, ("memory",)),
    SlashCommand("hooks", "Show the hooks, and their files", conversation.hooks),
    SlashCommand("mcp", "Show the MCP servers, with their files and tools", conversation.mcp),
    SlashCommand(
        "check", "Set a command that must pass", conversation.check, (), "[command|off]", between_turns=True
    ),
    SlashCommand(
        "attempts",
        "Try a task several times at once",
        conversation.attempts,
        (),
        "[n|off] [task]",
        between_turns=True,
    ),
    SlashCommand("new", "Start a new session", sessions.new, ("clear", "reset"), between_turns=True),
    SlashCommand(
        "resume",
        "Resume a session",
        sessions.resume,
        ("sessions", "continue"),
        "[search]",
        between_turns=True,
    ),
    SlashCommand("fork", "Continue in a copy", sessions.fork, ("branch",), "[title]", between_turns=True),
    SlashCommand("rename", "Give this session a title", sessions.rename, ("name", "title"), "[title]"),
    SlashCommand("copy", "Copy the last reply, or one code block", sessions.copy, argument="[code|n]"),
    SlashCommand("export", "Save the session as .md, .json or .html", sessions.export, ("save",), "[file]"),
    SlashCommand("diff", "Review what this session changed", review.diff, ("changes",), "[last]"),
    SlashCommand("undo", "Undo the last turn's file changes", changes.undo_turn, between_turns=True),
    SlashCommand("redo", "Redo what was undone", changes.redo_turn, between_turns=True),
    SlashCommand("checkpoints", "Restore earlier versions of files", changes.checkpoints, between_turns=True),
    SlashCommand("rewind", "Go back to an earlier prompt", changes.rewind, ("back",), between_turns=True),
    SlashCommand(
        "tree", "Show the branches, and switch to one", changes.tree, (), "[search]", between_turns=True
    ),
    SlashCommand(
        REVIEW.name,
        REVIEW.description,
        sessions.review,
        (),
        REVIEW.argument_hint,
        between_turns=True,
        is_replaceable=True,
    ),
    SlashCommand(
        "worktree", "Continue in a git worktree", sessions.worktree, (), "[name]", between_turns=True
    ),
    SlashCommand(
        "enhance", "Have the model rewrite a draft prompt", screen.enhance, ("improve",), "[prompt]"
    ),
    SlashCommand("history", "Search your earlier prompts", screen.history, argument="[search]"),
    SlashCommand("editor", "Write the prompt in $EDITOR", screen.editor, ("edit",)),
    SlashCommand("find", "Find text in the conversation", screen.find, ("search",), "[text]"),
    SlashCommand("expand", "Expand or collapse reasoning, output and diffs", screen.expand),
    SlashCommand(
        "print", "Print the conversation to the scrollback", screen.print_transcript, ("transcript",)
    ),
    SlashCommand("theme", "Choose the colours", screen.theme, ("themes",), "[name]"),
    SlashCommand("mouse", "Turn mouse capture on or off", screen.mouse),
    SlashCommand("palette", "Search all commands", screen.palette, ("commands",)),
    SlashCommand("keys", "Show the keys", screen.keys, ("hotkeys", "shortcuts")),
    SlashCommand("help", "Show the commands and keys", screen.help, ("?",)),
    SlashCommand("quit", "Quit toh", screen.quit, ("exit", "q")),
)
