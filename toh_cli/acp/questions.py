"""The model's questions and plans in an editor: forms where it has them, else requests for permission."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from acp import Client, RequestError, schema

from toh_cli.core.errors import Hint, TohError
from toh_cli.core.questions import Answers, PlanResponse, UserQuestion
from toh_cli.render.approval import PLAN_CHOICES

_Options = Mapping[str, tuple[schema.PermissionOptionKind, str]]  # By id: the kind and the name.

_PLAN_OPTIONS: _Options = {
    "ask": ("allow_once", PLAN_CHOICES["y"]),
    "auto": ("allow_always", PLAN_CHOICES["auto"]),
    "reject": ("reject_once", PLAN_CHOICES["n"]),
    "edit": ("reject_once", "Edit the plan, or say what to change"),  # It opens a form.
}
_ANSWER_IN_A_PROMPT = Hint("Give your answer as a prompt.")


@contextmanager
def asking(what: str, hint: Hint) -> Iterator[None]:
    """Around a request to the editor."""
    try:
        yield
    except (RequestError, ValueError, ConnectionError) as error:
        raise TohError("PERMISSION_DENIED", f"The editor did not answer {what}: {error}", hint) from error


class EditorQuestions(NamedTuple):
    """For one call."""

    editor: Client
    session_id: str
    call_id: str
    shows_forms: bool
    cancel_turn: Callable[[], None]

    async def review(self, plan: str) -> PlanResponse:
        options = {id: option for id, option in _PLAN_OPTIONS.items() if id != "edit" or self.shows_forms}
        while (chosen := await self._choose("Carry out this plan?", plan, options)) == "edit":
            fields = {
                "plan": schema.ElicitationStringPropertySchema(title="Plan", default=plan),
                "feedback": schema.ElicitationStringPropertySchema(title="Or say what to change"),
            }
            filled = await self._fill_in("Edit the plan, or send it back.", fields) or {}
            plan = str(filled.get("plan") or "").strip() or plan
            if feedback := str(filled.get("feedback") or "").strip():
                return PlanResponse(None, plan, feedback)
        return PlanResponse("ask" if chosen == "ask" else "auto" if chosen == "auto" else None, plan)

    async def answer(self, questions: Sequence[UserQuestion]) -> Answers:
        if not self.shows_forms:
            return [await self._pick(question) for question in questions]
        fields: dict[str, Any] = {}
        for number, question in enumerate(questions, 1):
            if question.options:
                fields[f"choice_{number}"] = _choice_field(question)
            title = "Or in your own words" if question.options else question.question
            fields[f"words_{number}"] = schema.ElicitationStringPropertySchema(title=title)
        if (filled := await self._fill_in(" ".join(each.question for each in questions), fields)) is None:
            return None
        return [
            [*_texts(filled.get(f"choice_{number}")), *_texts(filled.get(f"words_{number}"))]
            for number in range(1, len(questions) + 1)
        ]

    async def _pick(self, question: UserQuestion) -> list[str]:
        """A request takes one option, so several are picked one after another."""
        left = {str(number): option for number, option in enumerate(question.options, 1)}
        text = "\n".join(f"- **{each.label}** {each.description}".rstrip() for each in question.options)
        picked: list[str] = []
        while left and (question.multi_select or not picked):
            options: _Options = {id: ("allow_once", option.label) for id, option in left.items()}
            last = f"Done: {', '.join(picked)}" if picked else "Skip; I will answer in a prompt"
            chosen = await self._choose(question.question, text, {**options, "done": ("reject_once", last)})
            if chosen not in left:
                break
            picked.append(left.pop(chosen).label)
        return picked

    async def _choose(self, title: str, markdown: str, options: _Options) -> str:
        """The id of the chosen option."""
        content = schema.ContentToolCallContent(content=schema.TextContentBlock(text=markdown))
        call = schema.ToolCallUpdate(tool_call_id=self.call_id, title=title, content=[content])
        listed = [
            schema.PermissionOption(option_id=id, kind=kind, name=name)
            for id, (kind, name) in options.items()
        ]
        with asking("a question", _ANSWER_IN_A_PROMPT):
            outcome = (await self.editor.request_permission(self.session_id, call, listed)).outcome
        if isinstance(outcome, schema.DeniedOutcome):  # The protocol's name for a cancelled prompt.
            self.cancel_turn()
            return await asyncio.Future[str]()  # The cancellation ends this wait.
        return outcome.option_id

    async def _fill_in(self, message: str, fields: dict[str, Any]) -> Mapping[str, object] | None:
        """None if the user declined the form, or closed it."""
        form = schema.ElicitationFormSessionMode(
            session_id=self.session_id,
            tool_call_id=self.call_id,
            requested_schema=schema.ElicitationSchema(type="object", properties=fields),
        )
        with asking("a question", _ANSWER_IN_A_PROMPT):
            response = await self.editor.create_elicitation(message, form)
        return (response.content or {}) if isinstance(response, schema.AcceptElicitationResponse) else None


def _choice_field(question: UserQuestion) -> object:
    options = [
        schema.EnumOption(const=each.label, title=each.label, description=each.description or None)
        for each in question.options
    ]
    title, description = question.header or None, question.question
    if question.multi_select:
        items = schema.TitledMultiSelectItems(any_of=options)
        return schema.ElicitationMultiSelectPropertySchema(title=title, description=description, items=items)
    return schema.ElicitationStringPropertySchema(title=title, description=description, one_of=options)


def _texts(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each]
