"""Approvals, plans and the model's questions in an editor, as requests for permission or as forms."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from acp import Client, RequestError, schema

from toh_cli.acp import updates
from toh_cli.core.errors import Hint, TohError, suggest
from toh_cli.core.events import ApprovalRequest, ApprovalResponse
from toh_cli.core.questions import Answers, PlanResponse, UserQuestion
from toh_cli.render.approval import PLAN_CHOICES, choices_for

_Options = Mapping[str, tuple[schema.PermissionOptionKind, str]]  # By id: the kind and the name.

# By the key of a choice: its id and kind. An editor's shortcut takes the first option of a kind.
_APPROVAL_OPTIONS: dict[str, tuple[str, schema.PermissionOptionKind]] = {
    "y": ("allow_once", "allow_once"),
    "a": ("allow_always", "allow_always"),
    "s": ("allow_session", "allow_always"),
    "auto": ("switch_to_auto", "allow_always"),
    "n": ("reject_once", "reject_once"),
}
_PLAN_OPTIONS: _Options = {
    "ask": ("allow_once", PLAN_CHOICES["y"]),
    "auto": ("allow_always", PLAN_CHOICES["auto"]),
    "reject": ("reject_once", PLAN_CHOICES["n"]),
    "edit": ("reject_once", "Edit the plan, or say what to change"),  # It opens a form.
}
_ANSWER_IN_A_PROMPT = Hint("Give your answer as a prompt.")


class EditorQuestions(NamedTuple):
    """For one call."""

    editor: Client
    session_id: str
    call_id: str
    shows_forms: bool
    cancel_turn: Callable[[], None]

    async def approve(self, request: ApprovalRequest, folder: Path) -> ApprovalResponse:
        choices = {choice.key: choice for choice in choices_for(request)}
        offered = {
            id: (kind, choices[key]) for key, (id, kind) in _APPROVAL_OPTIONS.items() if key in choices
        }
        options = {id: (kind, choice.label) for id, (kind, choice) in offered.items()}
        call = updates.awaiting_approval(self.call_id, request, folder)
        with _asking("a request for approval", suggest("Choose another mode, or add an {} rule.", "--allow")):
            chosen = await self._request_permission(call, options)
        return (offered[chosen][1].response if chosen in offered else None) or ApprovalResponse(False)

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

    async def _choose(self, title: str, text: str, options: _Options) -> str:
        call = schema.ToolCallUpdate(tool_call_id=self.call_id, title=title, content=[updates.markdown(text)])
        with _asking("a question", _ANSWER_IN_A_PROMPT):
            return await self._request_permission(call, options)

    async def _request_permission(self, call: schema.ToolCallUpdate, options: _Options) -> str:
        """The id of the chosen option."""
        listed = [
            schema.PermissionOption(option_id=id, kind=kind, name=name)
            for id, (kind, name) in options.items()
        ]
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
        with _asking("a question", _ANSWER_IN_A_PROMPT):
            response = await self.editor.create_elicitation(message, form)
        return (response.content or {}) if isinstance(response, schema.AcceptElicitationResponse) else None


@contextmanager
def _asking(what: str, hint: Hint) -> Iterator[None]:
    try:
        yield
    except (RequestError, ValueError, ConnectionError) as error:
        raise TohError("PERMISSION_DENIED", f"The editor did not answer {what}: {error}", hint) from error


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
