"""Checks what a program passes to `Agent`, so that a mistake raises at once, not during a turn."""

from __future__ import annotations

import asyncio
import inspect
import os
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toh_cli.agent.turn import Hooks
from toh_cli.config.settings import McpSettings
from toh_cli.core.events import ApprovalRequest, ApprovalResponse
from toh_cli.core.messages import UserPart
from toh_cli.core.options import Options
from toh_cli.core.paths import attempts_dir, working_folder
from toh_cli.core.secrets import Redactor
from toh_cli.sessions.session import Session
from toh_cli.sessions.store import session_for
from toh_cli.tools.registry import tool_class
from toh_cli.tools.tool import Tool

if TYPE_CHECKING:
    from toh_cli.agent.recording import Cassette
    from toh_cli.core.questions import Answer, ReviewPlan
    from toh_cli.sessions.worktree import Worktree

Prompt = str | Sequence[UserPart]
Approve = Callable[[ApprovalRequest], bool | ApprovalResponse | Awaitable[bool | ApprovalResponse]]


class RunOptions(Options, total=False):
    tools: Sequence[Callable[..., Any] | Tool[Any]]
    hooks: Sequence[Hooks]
    approve: Approve | None
    answer: Answer | None
    review_plan: ReviewPlan | None


def check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be a function.")


def checked_servers(mcp: Mapping[str, McpSettings] | None) -> Mapping[str, McpSettings]:
    servers = {} if mcp is None else mcp
    if not (isinstance(servers, Mapping) and all(isinstance(each, McpSettings) for each in servers.values())):
        raise TypeError("mcp must map each server's name to its McpSettings.")
    return servers


def checked_tools(tools: Sequence[Callable[..., Any] | Tool[Any]]) -> list[Tool[Any]]:
    if not tools:
        return []
    from toh_cli.tools.function import FunctionTool

    checked = [tool if isinstance(tool, Tool) else FunctionTool(tool) for tool in tools]
    taken = {"mcp_lookup", "mcp_call"}
    for tool in checked:
        if tool.name in taken or tool.name.startswith("mcp__") or tool_class(tool.name) is not Tool:
            raise ValueError(f"The tool name {tool.name!r} is taken.")
        taken.add(tool.name)
    return checked


def checked_hooks(hooks: Sequence[Hooks]) -> list[Hooks]:
    for hook in hooks:
        if not isinstance(hook, Hooks):
            raise TypeError(f"Each of hooks must be an instance of a Hooks subclass, not {hook!r}.")
        for name in dir(hook):
            if name.startswith(("before_", "after_")) and callable(method := getattr(hook, name)):
                _check_hook_method(f"{type(hook).__name__}.{name}", method, vars(Hooks).get(name))
    return list(hooks)


def _check_hook_method(name: str, method: Callable[..., Any], declared: Callable[..., Any] | None) -> None:
    if not declared:  # A guard with a mistyped name would let everything pass.
        raise TypeError(f"{name} would never be called, since Hooks has no such method.")
    if not inspect.iscoroutinefunction(method):
        raise TypeError(f"{name} must be async.")
    _, *parameters = inspect.signature(declared).parameters
    try:
        inspect.signature(method).bind(*parameters)
    except TypeError:
        raise TypeError(f"{name} must take ({', '.join(parameters)}).") from None


def require_exit_statuses() -> None:
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        raise RuntimeError("This program ignores SIGCHLD, so toh could not tell whether a command failed.")


def is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def check_prompt(prompt: Prompt, attach: Sequence[str | Path]) -> None:
    if isinstance(attach, str | Path):
        raise TypeError("attach takes a list of paths.")
    if not (isinstance(prompt, str) or all(isinstance(part, UserPart) for part in prompt)):
        raise TypeError(f"The prompt must be a string, not {prompt!r}.")
    if not (attach or (prompt.strip() if isinstance(prompt, str) else prompt)):
        raise ValueError("The prompt is empty.")


def schema_hook(options: Options) -> Callable[[], Hooks] | None:
    """A factory for each turn's schema check, or None if there is no schema."""
    if (source := options.get("schema")) is None:
        return None
    from toh_cli.agent.schema import Schema, SchemaCheck

    return partial(SchemaCheck, Schema.load(source))


def open_cassette(options: Options, cwd: Path, redactor: Redactor) -> Cassette | None:
    if not (path := options.get("record") or options.get("replay")):
        return None
    from toh_cli.agent.recording import Recorder, Replayer

    return (Recorder if options.get("record") else Replayer)(Path(path), cwd, options.get("system"), redactor)


def open_worktree(options: Options) -> Worktree | None:
    if (name := options.get("worktree")) is None:
        return None
    from toh_cli.sessions.worktree import Worktree

    return Worktree.open(working_folder(options.get("cwd")), name)


def remove_abandoned_attempts() -> list[str]:
    """Delete the workspace copies that a killed toh left behind. Returns notices for the user."""
    if not (os.path.isdir(folder := attempts_dir()) and any(folder.glob("*"))):
        return []
    from toh_cli.agent.attempts.results import remove_abandoned

    return list(remove_abandoned())


def open_session(options: Options) -> Session:
    """Wait briefly for a killed toh's session lock, unless waiting would block an event loop."""
    return session_for(options, lock_timeout=0) if is_in_event_loop() else session_for(options)
