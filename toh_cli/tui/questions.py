"""The questions that open by themselves: approvals, the model's choices and plans, trust, and `auto`."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.segment import Segment

from toh_cli.config.project import ChatMode, save_chat_mode, saved_chat_mode, settings_choose_mode
from toh_cli.config.trust import TrustItem, asks_by_file, trust
from toh_cli.core.errors import TohError
from toh_cli.core.events import ApprovalRequest, ApprovalResponse
from toh_cli.core.paths import repository_root, short_path
from toh_cli.core.questions import Answers, PlanRequest, PlanResponse, QuestionRequest, UserQuestion
from toh_cli.core.text import one_line, visible
from toh_cli.render.approval import (
    PLAN_CHOICES,
    PLAN_MODES,
    ApprovalBlock,
    ApprovalChoice,
    choices_for,
    feedback_in,
)
from toh_cli.render.markdown import AnswerBlock, plain_text
from toh_cli.render.markdown.blocks import inline_spans
from toh_cli.render.rows import ACCENT, GOOD, MUTED, Row, width_of, wrap
from toh_cli.tools.permissions.rules import parse_rule
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Body, Layout, MenuItem, Question, TextPrompt
from toh_cli.tui.drawing import Listing, choice_style, pointer
from toh_cli.tui.external import edit_text

_AUTO_OFFER = (
    "In auto mode toh edits files and runs commands without asking. Commands run in a sandbox, with no "
    "network and no writes outside the project, and /undo takes back a turn's changes."
)

_MIN_BODY_ROWS = 3


async def ask_approval(chat: Chat, approval: ApprovalRequest) -> ApprovalResponse:
    view = chat.view
    view.ring(f"Approval needed: {approval.subject}")
    await view.typing_pause()
    body, items = (
        [ApprovalBlock(approval)],
        [MenuItem(each.key, each.label, each) for each in choices_for(approval)],
    )

    def refuse_with(draft: str) -> ApprovalChoice:
        feedback = feedback_in(words_of(chat, draft))
        return ApprovalChoice("n", "No", ApprovalResponse(allow=False, feedback=feedback))

    def question() -> Question[ApprovalChoice]:
        if approval.kind == "question":  # It has no call to refuse, so a draft is no answer to it.
            return Question("Question", body, items, default=len(items) - 1)
        return Question("Approval", body, items, answer_with=refuse_with)

    while choice := await view.open(question()):
        if choice.response:
            return choice.response
        prompt = TextPrompt("Always allow, in this project", body, text=approval.rule, check=parse_rule)
        if rule := await view.open(prompt):
            return ApprovalResponse(allow=True, rule=rule)
    return ApprovalResponse(allow=False, cancel=True)


def words_of(chat: Chat, draft: str) -> str:
    """A draft as an answer. One with files is also sent, since only a message can carry those."""
    pastes = chat.pastes
    if pastes.attached_to(draft) or " @" in f" {draft}":
        chat.submit(draft)
    return pastes.unfold(draft)


async def ask_trust(chat: Chat, request: list[TrustItem]) -> None:
    root = chat.root
    files = [
        Listing(
            [("•", visible(ask)) for ask in asks], visible(f"{short_path(path, root)} would:", ""), gap=False
        )
        for path, asks in asks_by_file(request).items()
    ]
    body: Body = [*files, "Trust it only if you trust whoever wrote it. toh asks again when it changes."]
    items = [MenuItem("y", "Trust it", True), MenuItem("n", "Ignore it for now", False)]
    question = Question("Trust these settings?", body, items, default=1)
    question.hints["Esc"] = "cancel"
    await chat.view.typing_pause()
    if await chat.view.open(question):
        await asyncio.to_thread(trust, root, request)
        chat.agent.apply_settings()
        apply_saved_mode(chat)
    else:
        chat.note("Those settings are ignored. /trust asks again.")


def apply_saved_mode(chat: Chat) -> None:
    repository = _repository_without_mode(chat)
    if repository and saved_chat_mode(repository) == "auto" and chat.agent.mode != "plan":
        chat.agent.mode = "auto"


async def offer_auto(chat: Chat) -> None:
    """Ask once for each repository. This waits until the chat is idle, and nothing waits for it."""
    agent, repository = chat.agent, _repository_without_mode(chat)
    if not repository or saved_chat_mode(repository) or agent.options.get("no_tools"):
        return
    if Path.home().resolve().is_relative_to(agent.cwd):  # There `auto` asks as `ask` does.
        return
    await agent.wait_until_idle()
    if not await asyncio.to_thread(_has_sandbox, agent.cwd):
        return
    await chat.view.typing_pause()
    while agent.is_busy:
        await agent.wait_until_idle()
        await chat.view.typing_pause()
    if agent.mode != "ask" or not _repository_without_mode(chat):  # The user has chosen meanwhile.
        return
    # After a reply, "yes" and "no" may well be meant for the model.
    yes, no = ("auto", "ask") if agent.session.context else ("y", "n")
    items: list[MenuItem[ChatMode]] = [
        MenuItem(yes, "Yes, use auto mode in this project", "auto"),
        MenuItem(no, "No, ask before each edit and command", "ask"),
    ]
    if mode := await chat.view.open(Question("Work without asking?", [_AUTO_OFFER], items, is_optional=True)):
        agent.mode = mode
        chat.refresh()
        await asyncio.to_thread(save_chat_mode, repository, mode)
        chat.note(f"Chats in this project now start in {mode} mode. /permissions takes that back.")


def _repository_without_mode(chat: Chat) -> Path | None:
    """The chat's repository, if it has one and neither a flag nor a setting chooses the mode."""
    agent = chat.agent
    if agent.options.get("mode") or not (repository := repository_root(agent.cwd)):
        return None
    return None if settings_choose_mode(agent.cwd) else repository


def _has_sandbox(folder: Path) -> bool:
    from toh_cli.tools.sandbox import sandbox_status

    return sandbox_status(folder)[0]


class ChoiceQuestion(Question[list[str]]):
    """Gives the chosen labels and the user's own words, or an empty list to go back a question."""

    placeholder = "Or type your own answer"
    draft_label = "Answer with this"

    def __init__(self, question: UserQuestion, number: int, count: int, words: Callable[[str], str]) -> None:
        title = f"Question {number} of {count}" if count > 1 else "Question"
        items = [MenuItem(str(n), each.label, [each.label]) for n, each in enumerate(question.options, 1)]
        super().__init__(
            " · ".join(filter(None, (title, one_line(question.header, 30)))),
            [AnswerBlock(question.question)],
            items,
            answer_with=lambda draft: [*dict.fromkeys([*self._ticked_labels, *question.read(words(draft))])],
        )
        self._question = question
        self._ticked: set[int] = set()
        self._max_rows: int | None = None  # Of the option that is pointed at, while there is too little room.
        self.hints = {}
        if items:
            self.hints["↑↓"] = "move"
        else:  # The arrows are then the draft's.
            self.placeholder = "Type your answer"
            del self.keys["up"], self.keys["down"]
        if items and question.multi_select:
            self.hints["Space"], self.keys["space"] = "tick", lambda: False if self._draft else self._tick()
        self.hints["Enter"] = "answer"
        if number > 1:
            self.hints["←"], self.keys["left"] = "back", lambda: False if self._draft else self.close([])
        self.hints["Esc"] = "interrupt the turn"

    @property
    def _ticked_labels(self) -> list[str]:
        return [self.choices[index].label for index in sorted(self._ticked)]

    def _tick(self) -> None:
        self._ticked ^= {self._position}

    def _choose(self) -> None:
        if self._ticked and not self.points_at_draft:
            self._ticked |= {self._position} if self.typed_choice == self._position else set()
            self.close(self._ticked_labels)
        else:
            super()._choose()

    def draw(self, width: int, height: int) -> Layout:
        """Where they would crowd out the question, the options that are not pointed at get one row each."""
        self._max_rows = None
        rows = sum(len(self._choice_rows(index, width)) for index in range(len(self.choices)))
        if rows > height - _MIN_BODY_ROWS:
            self._max_rows = max(height - _MIN_BODY_ROWS - len(self.choices) + 1, 1)
        return super().draw(width, height)

    def _choice_rows(self, index: int, width: int) -> list[Row]:
        option, is_pointed = self._question.options[index], index == self._position
        margin = [*pointer(is_pointed), Segment(f"{index + 1}  ", ACCENT)]
        if self._question.multi_select:
            margin.append(Segment("[x] ", GOOD) if index in self._ticked else Segment("[ ] ", MUTED))
        rows = wrap(inline_spans(option.label, choice_style(is_pointed)), width, margin)
        if option.description:
            rows += wrap(inline_spans(option.description, MUTED), width, [Segment(" " * width_of(margin))])
        return rows[: self._max_rows if is_pointed else 1] if self._max_rows else rows


async def ask_questions(chat: Chat, request: QuestionRequest) -> Answers:
    chat.view.ring(plain_text(request.questions[0].question))
    await chat.view.typing_pause()
    questions, answers = request.questions, list[list[str]]()
    while (done := len(answers)) < len(questions):
        dialog = ChoiceQuestion(questions[done], done + 1, len(questions), partial(words_of, chat))
        if (answer := await chat.view.open(dialog)) is None:
            chat.interrupt()
            return None
        answers = [*answers, answer] if answer else answers[:-1]
    return answers


async def ask_about_plan(chat: Chat, request: PlanRequest) -> PlanResponse:
    view, plan = chat.view, request.plan
    view.ring("A plan is ready for review")
    await view.typing_pause()
    while answer := await view.open(_plan_question(chat, plan, is_edited=plan != request.plan)):
        if isinstance(answer, PlanResponse):
            return answer
        try:
            with view.suspended():
                plan = (await edit_text(plan, chat.agent.redactor.environment())).strip() or plan
        except (TohError, OSError) as error:
            chat.report(error)
    if plan != request.plan:
        chat.remember(plan)
        chat.flash("Your version of the plan is under ↑")
    chat.interrupt()
    return PlanResponse(None, plan)


def _plan_question(chat: Chat, plan: str, *, is_edited: bool) -> Question[PlanResponse | str]:
    items: list[MenuItem[PlanResponse | str]] = [
        MenuItem(key, label, key if key == "e" else PlanResponse(PLAN_MODES.get(key), plan))
        for key, label in PLAN_CHOICES.items()
    ]
    question = Question(
        "Carry out your edited plan?" if is_edited else "Carry out this plan?",
        [AnswerBlock(plan)],
        items,
        answer_with=lambda draft: PlanResponse(None, plan, feedback_in(words_of(chat, draft))),
    )
    question.placeholder, question.draft_label = "Or type what to change", "Send the plan back with this"
    question.keys["ctrl+g"] = partial(question.close, "e")
    return question
