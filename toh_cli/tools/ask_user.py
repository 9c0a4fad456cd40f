"""The tools that wait for the user: `ask_user_question` and `exit_plan_mode`. Neither has a time limit."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated

from msgspec import Meta, Struct

from toh_cli.core.errors import ToolError
from toh_cli.core.messages import Json, ToolResult, ToolSpec, as_text
from toh_cli.core.questions import Answers, PlanRequest, PlanResponse, QuestionRequest, UserQuestion, Words
from toh_cli.core.text import well_formed
from toh_cli.tools.tool import MAX_OUTPUT_BYTES, Tool, ToolContext

_STRING = {"type": "string"}
_SKIPPED = "(skipped)"
_CODE_OR_BOLD = r"`(.+?)`|\*\*(?![\s/])(.+?)\*\*"


def _list_of(properties: Json, *required: str) -> Json:
    return {"type": "array", "items": {"type": "object", "properties": properties, "required": [*required]}}


def _as_title(markdown: str) -> str:
    """`markdown` with its first line as plain text, since every front end shows that in the call's row."""
    first, line_break, rest = markdown.lstrip("# \n").rstrip().partition("\n")
    return re.sub(_CODE_OR_BOLD, lambda span: span[1] or span[2].replace("`", ""), first) + line_break + rest


class QuestionArguments(Struct):
    questions: Annotated[tuple[UserQuestion, ...], Meta(min_length=1, max_length=9)]


class AskUserQuestionTool(Tool[QuestionArguments]):
    name = "ask_user_question"
    description = (
        "Put a choice to the user, when it is theirs to make and you cannot find the answer. Up to 4"
        " questions, each with a short `header` and 2 to 4 options, the best first. They can always answer in"
        " their own words."
    )
    arguments = QuestionArguments
    result_view = "text"

    def __init__(self, answer: Callable[[QuestionRequest], Awaitable[Answers]]) -> None:
        self._answer = answer

    def spec(self) -> ToolSpec:
        """Written out, since a generated schema has references, which some vendors refuse."""
        options = _list_of({"label": _STRING, "description": _STRING}, "label")
        parts = {"question": _STRING, "header": _STRING, "options": options}
        questions = _list_of(parts | {"multi_select": {"type": "boolean"}}, "question", "options")
        schema = {"type": "object", "properties": {"questions": questions}, "required": ["questions"]}
        return ToolSpec(self.name, self.description, schema)

    @classmethod
    def subject(cls, arguments: Json) -> str:
        listed = questions if isinstance(questions := arguments.get("questions"), list) else [arguments]
        topics = (each.get("header") or each.get("question", "") for each in listed if isinstance(each, dict))
        return ", ".join(_as_title(as_text(topic)) for topic in topics)

    async def run(self, arguments: QuestionArguments, context: ToolContext) -> ToolResult:
        questions = context.workspace.redactor.redact_content(arguments.questions)
        answers = await context.wait_for_user(self._answer(QuestionRequest(context.call.id, questions)))
        if answers is None:
            return context.result("The user did not answer.", ["Do not choose for them."], status="denied")
        given = [(each if isinstance(each, str) else "; ".join(each)) or _SKIPPED for each in answers]
        lines = [f"{each.question}\nAnswer: {answer}" for each, answer in zip(questions, given, strict=True)]
        context.output_limit = MAX_OUTPUT_BYTES  # The user's words are not cut to a share of the step.
        return context.result("\n".join(lines), ["Do not choose for them."] if _SKIPPED in given else ())


class PlanArguments(Struct):
    plan: Words


class ExitPlanModeTool(Tool[PlanArguments]):
    name = "exit_plan_mode"
    description = "Only in plan mode: give the user your whole plan, in Markdown, to approve or send back."
    arguments = PlanArguments
    kind = "switch_mode"
    result_view = "markdown"

    def __init__(
        self, review: Callable[[PlanRequest], Awaitable[PlanResponse]], on_approved: Callable[[str], None]
    ) -> None:
        self._review = review
        self._on_approved = on_approved

    @classmethod
    def subject(cls, arguments: Json) -> str:
        return _as_title(as_text(arguments.get("plan", "")))

    async def run(self, arguments: PlanArguments, context: ToolContext) -> ToolResult:
        if not context.permissions.is_planning:
            raise ToolError("Plan mode is off, so no plan needs approval.", "Go on as the mode allows.")
        proposed = context.workspace.redactor.redact(arguments.plan.strip())
        response = await context.wait_for_user(self._review(PlanRequest(context.call.id, proposed)))
        plan = well_formed(response.plan).strip() or proposed
        said = [f"They said: {response.feedback}"] if response.feedback else []
        is_edited = plan != proposed
        context.output_limit = MAX_OUTPUT_BYTES
        if not response.mode:
            advice = "Revise it, and call this tool again." if said or is_edited else "Ask what to change."
            notes = [advice, f"They edited it to:\n\n{plan}"] if is_edited else [advice]
            text = " ".join(["The user sent the plan back.", *said])
            return context.result(text, notes, status="denied", state="sent back")
        self._on_approved(context.redactor.redact(plan))
        context.permissions.mode = response.mode
        state = "edited and approved" if is_edited else "approved"
        note = f"\nThe user has {state} the plan, and plan mode is off. Carry it out as it stands above."
        return context.result(plan, [note, *said], state=state)
