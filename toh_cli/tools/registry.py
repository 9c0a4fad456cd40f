"""The tools of a turn, and the one place where a call is checked, run, masked and bounded."""

import asyncio
import re
import time
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any, cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.errors import TohError, ToolDenied, ToolError, explain_and_log
from toh_cli.core.messages import CHECK_CALL, Json, ToolCall, ToolResult
from toh_cli.core.options import ToolSet
from toh_cli.core.text import one_line
from toh_cli.tools.bash import BashTool, JobTool
from toh_cli.tools.file_tools import (
    ApplyPatchTool,
    EditTool,
    FileTool,
    FindTool,
    GrepTool,
    ReadTool,
    StrReplaceEditorTool,
    WriteTool,
)
from toh_cli.tools.output import Capture
from toh_cli.tools.task import TaskTool
from toh_cli.tools.tool import Tool, ToolContext, json_schema
from toh_cli.tools.web import WebFetchTool, WebSearchTool

# These need nothing but their context. The others are made by the agent.
WORKSPACE_TOOLS: tuple[Tool[Any], ...] = (
    *(ReadTool(), WriteTool(), EditTool(), BashTool()),
    *(JobTool(), GrepTool(), FindTool()),
)
_BY_NAME = {tool.name: tool for tool in (*WORKSPACE_TOOLS, StrReplaceEditorTool(), ApplyPatchTool())}
_TOOL_SETS: dict[ToolSet, list[str]] = {
    "standard": [tool.name for tool in WORKSPACE_TOOLS],
    "minimal": ["bash", "str_replace_editor"],
}
# Models fall back on the file tools that they were trained on, and a command's result can point to `job`.
_UNLISTED = ("read", "write", "edit", "str_replace_editor", "apply_patch", "job")
_CLASSES: list[type[Tool[Any]]] = [*map(type, _BY_NAME.values()), WebSearchTool, WebFetchTool, TaskTool]
BUILTIN_TOOLS = {tool.name: tool for tool in _CLASSES}
_WRITING_TOOL = r"(?i)write|edit|patch|replace|save|file"  # In the name of an MCP or function tool.


def tool_class(name: str) -> type[Tool[Any]]:
    """The class that says how a call is shown. Any tool that is not built in has the defaults."""
    if name in ("ask_user_question", "exit_plan_mode"):  # Loaded only where there is somebody to ask.
        from toh_cli.tools.ask_user import AskUserQuestionTool, ExitPlanModeTool

        return ExitPlanModeTool if name == ExitPlanModeTool.name else AskUserQuestionTool
    return BUILTIN_TOOLS.get(name, BashTool if name == CHECK_CALL else Tool)


def respell_builtin(call: ToolCall) -> ToolCall:
    from toh_cli.tools.aliases import respell

    return respell(call, _builtin_schemas())


@cache
def _builtin_schemas() -> dict[str, Json]:
    return {name: json_schema(cast(type, tool.arguments)) for name, tool in BUILTIN_TOOLS.items()}


def workspace_tools(tool_set: ToolSet, *, prefers_patches: bool) -> list[Tool[Any]]:
    names = ("apply_patch" if prefers_patches and name == "edit" else name for name in _TOOL_SETS[tool_set])
    return [_BY_NAME[name] for name in names]


class ToolRegistry:
    def __init__(self, tools: Iterable[Tool[Any]]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self.specs = tuple(tool.spec() for tool in self._tools.values() if tool.is_listed)
        if any(isinstance(tool, FileTool) for tool in self._tools.values()):
            self._tools |= {name: _BY_NAME[name] for name in _UNLISTED if name not in self._tools}

    def get(self, name: str) -> Tool[Any] | None:
        return self._tools.get(name)

    def respell(self, call: ToolCall) -> ToolCall:
        """Translate another agent's spelling of a call. Hooks, rules and transcripts see only the result."""
        from toh_cli.tools.aliases import respell

        return respell(call, self._schemas)

    @cached_property
    def _schemas(self) -> dict[str, Json]:
        return {name: tool.spec().parameters for name, tool in self._tools.items()}

    async def run(self, context: ToolContext) -> ToolResult:
        """Whatever goes wrong is the call's result; only cancellation is raised."""
        call, context.started = context.call, time.monotonic()
        context.redactor.recall(context.session.id, context.session.context)
        saved_outputs = context.workspace.saved_outputs
        await saved_outputs.write(call.arguments)
        try:
            context.permissions.reload_deny_rules()
            if not (tool := self.get(call.name)):
                offered = ", ".join(spec.name for spec in self.specs)
                raise ToolError(f"There is no tool {call.name!r}.", f"The tools are: {offered}.")
            result = await _run_with_secrets_known(tool, _parse_arguments(call, tool), context)
        except Exception as error:
            result = error_result(error, context)
        result = _masked(result, context)
        output = _within_limit(result.output, context)
        await saved_outputs.write()
        return replace(result, output=output, seconds=round(time.monotonic() - context.started, 3))


def error_result(error: Exception, context: ToolContext) -> ToolResult:
    if isinstance(error, ToolError):
        result = context.result(str(error), status="denied" if isinstance(error, ToolDenied) else "error")
        return replace(result, model_note=error.advice)
    explained = explain_and_log(error, context.workspace.redactor)
    prefix = f"{explained.failure.reason}: " if isinstance(error, TohError) else ""
    return context.result(prefix + explained.message, status="error")


async def _run_with_secrets_known(tool: Tool[Any], arguments: Any, context: ToolContext) -> ToolResult:
    """Secrets are looked up before the call, which may remove a file, and after it, which may make one."""
    if isinstance(tool, ReadTool | GrepTool | FileTool | TaskTool):  # These look secrets up themselves.
        return await tool.run(arguments, context)
    redactor, policy, text = context.redactor, context.permissions.policy, context.arguments_text
    await redactor.prepare(policy, text)
    if isinstance(tool, BashTool | JobTool):
        redactor.check_command(text)
    elif tool.changes_files and re.search(_WRITING_TOOL, tool.name):
        redactor.check_change("", text)
    try:
        result = await tool.run(arguments, context)
    except Exception as error:
        result = error_result(error, context)
    try:
        await redactor.update(policy, text, result.output)
    except asyncio.CancelledError:
        context.partial_output = _within_limit(redactor.redact(result.output), context)
        raise
    return result


def _within_limit(text: str, context: ToolContext) -> str:
    if len(data := text.encode(errors="replace")) <= context.output_limit:
        return data.decode()
    (output := Capture()).add(data)
    return context.show(output)


def _masked(result: ToolResult, context: ToolContext) -> ToolResult:
    if not context.shows_secrets:
        redact = context.redactor.redact
        change = result.change and replace(result.change, diff=redact(result.change.diff))
        more = tuple(replace(each, diff=redact(each.diff)) for each in result.more_changes)
        output, note = redact(result.output), result.model_note and redact(result.model_note)
        result = replace(result, output=output, model_note=note, change=change, more_changes=more)
    return context.workspace.redactor.redact_content(result)


def _parse_arguments(call: ToolCall, tool: Tool[Any]) -> Any:
    """An unknown argument is refused, since without it the call may mean something else."""
    try:
        given = msgspec.json.decode(call.arguments or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ToolError(
            f"The arguments are not a valid JSON object ({error}), so nothing was run.",
            "If your output was cut off, work in smaller pieces.",
        ) from error
    if isinstance(tool.arguments, type) and issubclass(tool.arguments, Struct):
        required = tool.spec().parameters["required"]
        # For an optional argument, null means that it is left out.
        given = {name: value for name, value in given.items() if value is not None or name in required}
        if unknown := [name for name in given if name not in tool.arguments.__struct_fields__]:
            raise _invalid(tool, f"there is no {one_line(', '.join(unknown), 100)}, so nothing was run")
    try:
        return msgspec.convert(given, tool.arguments, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid(tool, str(error)) from error


def _invalid(tool: Tool[Any], reason: str) -> ToolError:
    names = ", ".join(tool.spec().parameters.get("properties", ()))
    return ToolError(f"Invalid arguments: {reason}.", f"{tool.name} takes: {names}.")
