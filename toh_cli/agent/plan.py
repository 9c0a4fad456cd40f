"""Plan mode: the model may only read, until the user approves its plan."""

from msgspec.structs import replace

from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.core.errors import ToolDenied, ToolError
from toh_cli.core.messages import Message, ToolCall, UserMessage
from toh_cli.core.text import well_formed
from toh_cli.sessions.session import Session, SystemPrompt
from toh_cli.tools.registry import BUILTIN_TOOLS

_PLANNING, _APPROVED = "plan mode", "approved plan"  # Sections of the system prompt.
_INSTRUCTION = """\
Plan mode is on: the user wants a plan before anything changes. Investigate, and change nothing. \
Then propose a plan: the approach, the files to change, and how to check the result."""
_HOW_TO_END = " End by calling exit_plan_mode with it. A mere question needs only its answer."


class Planning(Hooks):
    """Tells the model of plan mode, and keeps an approved plan. `Permissions` refuses the changes.

    The plan is a section of the stored system prompt. So it belongs to its branch of the session, and a
    compaction, which writes that prompt anew, puts it before the model again.
    """

    def __init__(self) -> None:
        self._turn: TurnContext | None = None
        self._approved_in_step = 0

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> None:
        if turn.parent:
            return
        self._turn = turn
        if (stored := turn.session.system_prompt) and (plan := stored.sections.get(_APPROVED)):
            turn.sections = turn.sections | {_APPROVED: plan}
        _describe_mode(turn)

    async def before_tool(self, turn: TurnContext, call: ToolCall) -> None:
        if turn is self._turn and turn.steps == self._approved_in_step:
            raise ToolError("Not run: this call was made before the user's answer to the plan.")
        tool = turn.tools.get(call.name)
        # A program's own tools ask for no permission.
        if turn.permissions.is_planning and tool and tool.changes_files and call.name not in BUILTIN_TOOLS:
            raise ToolDenied("Denied: plan mode is read-only, and this tool may change things.")

    async def after_step(self, turn: TurnContext) -> None:
        has_changed = turn is self._turn and turn.permissions.is_planning != (_PLANNING in turn.sections)
        if has_changed and turn.last_reply and turn.last_reply.calls:  # No message may follow a pause.
            _describe_mode(turn)
            turn.store_system_prompt()

    def keep(self, plan: str) -> None:
        """Store an approved plan at once. It needs no note, since the call's result holds it."""
        if not ((turn := self._turn) and (stored := turn.session.system_prompt)):
            raise RuntimeError("A plan can be approved only in a turn.")
        section = {_APPROVED: f"The last plan that the user approved, which may be done by now:\n{plan}"}
        turn.sections = turn.sections | section
        turn.store(replace(stored, sections=stored.sections | section))
        self._approved_in_step = turn.steps


def was_planning(session: Session) -> bool:
    """Whether plan mode was on when the model was last asked."""
    return session.system_prompt is not None and _PLANNING in session.system_prompt.sections


def began_planning(session: Session, turn: str) -> bool:
    """Whether the prompt that opened `turn` was sent in plan mode. This reads the log."""
    is_planning = has_begun = False
    for entry in session.active_entries():
        if isinstance(entry, SystemPrompt):  # A changed one is logged just after the user's prompt.
            is_planning = _PLANNING in entry.sections
        elif has_begun and isinstance(entry, Message):
            break
        has_begun = has_begun or (isinstance(entry, UserMessage) and entry.turn == turn)
    return is_planning


def _describe_mode(turn: TurnContext) -> None:
    sections = {name: text for name, text in turn.sections.items() if name != _PLANNING}
    if turn.steps and "permissions" in sections:  # The mode has changed in the middle of the turn.
        sections["permissions"] = turn.redactor.redact(well_formed(turn.permissions.describe()))
    if turn.permissions.is_planning:
        sections[_PLANNING] = _INSTRUCTION + (_HOW_TO_END if turn.tools.get("exit_plan_mode") else "")
    turn.sections = sections
