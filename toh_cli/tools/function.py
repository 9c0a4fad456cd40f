"""A plain Python function as a tool."""

import asyncio
import contextvars
import inspect
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints

import msgspec
from msgspec.structs import asdict

from toh_cli.core.errors import ToolError
from toh_cli.core.messages import ToolResult, as_text
from toh_cli.tools.tool import Tool, ToolContext


async def call_function(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the user's function. One that is not async gets a thread of its own, so it holds up no agent."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)

    def call() -> Any:
        try:
            return function(*args, **kwargs)
        except (StopIteration, SystemExit) as error:  # These would hang or end the event loop.
            raise RuntimeError(f"The function raised {error!r}.") from error

    executor = ThreadPoolExecutor(1, "toh-function")  # The default executor's few threads are left to toh.
    returned = executor.submit(contextvars.copy_context().run, call)
    executor.shutdown(wait=False)
    try:
        result = await asyncio.wrap_future(returned)
    except asyncio.CancelledError:
        returned.add_done_callback(_close_coroutine)
        raise
    return await result if inspect.isawaitable(result) else result


def _close_coroutine(returned: Future[Any]) -> None:
    """Close a coroutine that a lambda returned too late, or Python would warn that it was never awaited."""
    has_result = not (returned.cancelled() or returned.exception())
    if has_result and inspect.iscoroutine(result := returned.result()):
        result.close()


class FunctionTool(Tool[Any]):
    """The name, docstring and parameters are the function's. A `ToolContext` parameter gets the context."""

    changes_files = True  # Any function might.

    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises TypeError for a function that cannot be described to a model."""
        self.name = getattr(function, "__name__", "")
        if not (callable(function) and re.fullmatch(r"[A-Za-z0-9_]{1,64}", self.name)):
            raise TypeError(f"A tool must be a function with an ASCII name, not {function!r}.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"The tool {self.name} must return its result, and not yield it.")
        self.description = inspect.getdoc(function) or self.name
        self._function = function
        self._context_parameters: list[str] = []
        fields = []
        for name, parameter in inspect.signature(function).parameters.items():
            try:
                if (kind := _type_of(parameter, function)) in (ToolContext, ToolContext | None):
                    self._context_parameters.append(name)
                else:
                    msgspec.json.schema(kind, schema_hook=_refuse_type)
                    fields.append((name, kind, _default(parameter)))
            except (TypeError, NameError) as error:
                raise TypeError(f"Cannot use the parameter {name} of {self.name}: {error}.") from error
        self.arguments = msgspec.defstruct(f"{self.name}_arguments", fields, kw_only=True)
        self.spec()  # So that a schema error is raised here, and not in the middle of a turn.

    async def run(self, arguments: Any, context: ToolContext) -> ToolResult:
        await context.before_change()
        keywords = asdict(arguments) | dict.fromkeys(self._context_parameters, context)
        if not inspect.iscoroutinefunction(self._function):  # Listeners are called on the loop's thread.
            loop, emit = asyncio.get_running_loop(), context.emit
            context.emit = lambda event: cast(None, loop.call_soon_threadsafe(emit, event))
        try:
            value = await call_function(self._function, **keywords)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ToolError(f"Something that {self.name} waited for was cancelled.") from None
        if isinstance(value, ToolResult):
            return value
        value = msgspec.to_builtins(value, enc_hook=str, str_keys=True)  # What JSON cannot hold becomes text.
        return context.result("(no output)" if value is None else as_text(value))


def _type_of(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """Resolve one annotation alone, since others may name types imported only for a type checker."""
    is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    if not is_named or parameter.annotation is parameter.empty:
        raise TypeError("it must be a named one with a type")
    names = {"ToolContext": ToolContext} | getattr(inspect.unwrap(function), "__globals__", {})
    annotated = SimpleNamespace(__annotations__={"type": parameter.annotation})
    kind = get_type_hints(annotated, names, include_extras=True)["type"]
    if get_origin(kind) is Annotated and isinstance(text := get_args(kind)[-1], str):
        return Annotated[kind, msgspec.Meta(description=text)]
    return kind


def _refuse_type(kind: type) -> dict[str, Any]:
    raise TypeError(f"JSON cannot hold the type {kind.__name__}")


def _default(parameter: inspect.Parameter) -> Any:
    """The parameter's default as a factory, since msgspec refuses a mutable default."""
    if parameter.default is parameter.empty:
        return msgspec.NODEFAULT
    return msgspec.field(default_factory=lambda: parameter.default)
