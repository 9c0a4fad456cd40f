"""The `task` tool: a subagent with a context of its own, and its parent's permissions and budget."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from toh_cli.config.resources import Subagent, model_family
from toh_cli.core.errors import ToolDenied, ToolError
from toh_cli.core.events import TurnResult
from toh_cli.core.messages import Message, ToolResult
from toh_cli.core.text import one_line
from toh_cli.tools.tool import Tool, ToolContext

# Runs a child agent, given the prompt, its definition, its model as PROVIDER/MODEL, and the call.
RunSubagent = Callable[[str, Subagent | None, str, ToolContext], Awaitable[TurnResult]]


class SubagentInfo(NamedTuple):
    id: str  # The id of its `task` call.
    prompt: str
    messages: list[Message]  # Its conversation so far.


class TaskArguments(Struct):
    prompt: str
    model: str | None = None
    agent: str | None = None


class TaskTool(Tool[TaskArguments]):
    name = "task"
    description = (
        "Hand a self-contained job to a subagent that has your tools but not this conversation, and get its"
        " report. Several run at once. model and agent: only those that the system prompt lists."
    )
    arguments = TaskArguments
    kind = "think"
    subject_argument = "prompt"
    concurrent = True

    def __init__(
        self,
        run_subagent: RunSubagent,
        subagents: Mapping[str, Subagent],
        model_for: Callable[[Subagent, str], str],
        own_model: str,
        models: Sequence[str],
    ) -> None:
        """`model_for` takes a subagent and `own_model`. `models` are those allowed for subagents."""
        self._run_subagent = run_subagent
        self._subagents = subagents
        self._model_for = model_for
        self._own_model = own_model
        self._models = models

    async def run(self, arguments: TaskArguments, context: ToolContext) -> ToolResult:
        subagent = self._subagents.get(arguments.agent or "")
        if arguments.agent and not subagent:
            known = one_line(", ".join(self._subagents), 8_000) or "none"
            raise ToolError(
                f"There is no agent {arguments.agent!r}.", f"Leave `agent` out, or use one of: {known}."
            )
        default = self._full_name(self._model_for(subagent, self._own_model)) if subagent else self._own_model
        model = self._full_name(arguments.model or default)
        if model not in self._models and model_family(arguments.model or ""):  # A habit such as "sonnet".
            model = default
        if model not in (self._own_model, default, *self._models):
            reason = f"the user has not allowed {model} for subagents"
            raise ToolDenied(f"PERMISSION_DENIED: {reason}.", "Leave `model` out.")
        result = await self._run_subagent(arguments.prompt, subagent, model, context)
        if result.error and result.error.reason == "ABORTED":  # Only the subagent was stopped, not the turn.
            raise ToolError("The user stopped this subagent.", "Do not start it again unless they ask.")
        if result.error:
            raise ToolError(f"The subagent did not finish. {result.error.reason}: {result.error.message}")
        return context.result(result.text)

    def _full_name(self, name: str) -> str:
        """A bare id means the one offered model of that id, else that of the session's provider."""
        matches = [model for model in self._models if model.partition("/")[2] == name]
        if name not in (self._own_model, *self._models) and len(matches) == 1:
            return matches[0]
        return name if "/" in name else f"{self._own_model.partition('/')[0]}/{name}"
