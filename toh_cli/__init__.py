"""toh: a coding agent for the terminal, and for Python programs.

Each name is imported when it is first used, so that `import toh_cli` costs nothing.
"""

from importlib import import_module

from toh_cli.core import __version__ as __version__

TYPE_CHECKING = False  # Not imported from `typing`, which would be most of this module's import time.
if TYPE_CHECKING:
    from toh_cli.agent.agent import Agent as Agent
    from toh_cli.agent.agent import run as run
    from toh_cli.agent.review import Reviewer as Reviewer
    from toh_cli.agent.review import review as review
    from toh_cli.agent.turn import Hooks as Hooks
    from toh_cli.agent.turn import TurnContext as TurnContext
    from toh_cli.core.errors import TohError as TohError
    from toh_cli.core.errors import ToolDenied as ToolDenied
    from toh_cli.core.errors import ToolError as ToolError
    from toh_cli.core.events import ApprovalRequest as ApprovalRequest
    from toh_cli.core.events import ApprovalResponse as ApprovalResponse
    from toh_cli.core.events import Event as Event
    from toh_cli.core.events import TurnResult as TurnResult
    from toh_cli.core.messages import AssistantMessage as AssistantMessage
    from toh_cli.core.messages import Text as Text
    from toh_cli.core.messages import ToolCall as ToolCall
    from toh_cli.core.messages import ToolResult as ToolResult
    from toh_cli.core.messages import UserMessage as UserMessage
    from toh_cli.core.questions import PlanRequest as PlanRequest
    from toh_cli.core.questions import PlanResponse as PlanResponse
    from toh_cli.core.questions import QuestionRequest as QuestionRequest
    from toh_cli.providers.route import Route as Route
    from toh_cli.tools.tool import ToolContext as ToolContext

_EXPORTS = {
    "agent.agent": ("Agent", "run"),
    "agent.review": ("Reviewer", "review"),
    "agent.turn": ("Hooks", "TurnContext"),
    "core.errors": ("TohError", "ToolDenied", "ToolError"),
    "core.events": ("ApprovalRequest", "ApprovalResponse", "Event", "TurnResult"),
    "core.messages": ("AssistantMessage", "Text", "ToolCall", "ToolResult", "UserMessage"),
    "core.questions": ("PlanRequest", "PlanResponse", "QuestionRequest"),
    "providers.route": ("Route",),
    "tools.tool": ("ToolContext",),
}


if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.
    __all__ = [name for names in _EXPORTS.values() for name in names]

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return ["__version__", *__all__]
