"""The questions that the model asks in the chat: its choices, and whether to carry out its plan."""

from collections.abc import Callable
from functools import partial

from rich.segment import Segment

from toh_cli.core.errors import TohError
from toh_cli.core.questions import Answers, PlanRequest, PlanResponse, QuestionRequest, UserQuestion
from toh_cli.core.text import one_line
from toh_cli.render.approval import PLAN_CHOICES, PLAN_MODES, feedback_in
from toh_cli.render.markdown import AnswerBlock
from toh_cli.render.rows import ACCENT, GOOD, MUTED, PLAIN, STRONG, Row, literal, width_of, wrap
from toh_cli.tui.approvals import words_of
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Layout, MenuItem
from toh_cli.tui.drawing import TextBlock, line
from toh_cli.tui.external import edit_text
from toh_cli.tui.question import Question

_MIN_BODY_ROWS = 3


class ChoiceQuestion(Question[list[str]]):
    """Gives the chosen labels and the user's own words, or an empty list to go back a question."""

    placeholder = "Or type your own answer"
    draft_label = "Answer with this"

    def __init__(self, question: UserQuestion, number: int, count: int, words: Callable[[str], str]) -> None:
        title = f"Question {number} of {count}" if count > 1 else "Question"
        items = [MenuItem(str(n), each.label, [each.label]) for n, each in enumerate(question.options, 1)]
        super().__init__(
            " · ".join(filter(None, (title, one_line(question.header, 30)))),
            [TextBlock(question.question, STRONG)],
            items,
            answer_with=lambda draft: [*dict.fromkeys([*self._ticked_labels, *question.read(words(draft))])],
        )
        self._question = question
        self._ticked: set[int] = set()
        self._can_go_back = number > 1
        self._max_rows: int | None = None  # Of the option that is pointed at, while there is too little room.
        self.hints = {"↑↓": "move", "Space": "tick"} if question.multi_select else {"↑↓": "move"}
        if not items:
            self.hints, self.placeholder = {}, "Type your answer"
        self.hints |= {"Enter": "answer"} | ({"←": "back"} if self._can_go_back else {})
        self.hints["Esc"] = "interrupt the turn"

    @property
    def _ticked_labels(self) -> list[str]:
        return [self.choices[index].label for index in sorted(self._ticked)]

    def press(self, key: str) -> bool:
        if key in ("up", "down") and not self.choices:
            return False
        if key == "space" and self._question.multi_select and self.choices and not self._draft:
            self._ticked ^= {self._position}
        elif key == "left" and self._can_go_back and not self._draft:
            self.close([])
        elif key == "enter" and self._ticked and not self.points_at_draft:
            self._ticked |= {self._position} if self.typed_choice == self._position else set()
            self.close(self._ticked_labels)
        else:
            return super().press(key)
        return True

    def draw(self, width: int, height: int) -> Layout:
        """Where they would crowd out the question, the options that are not pointed at get one row each."""
        self._max_rows = None
        rows = sum(len(self._choice_rows(index, width)) for index in range(len(self.choices)))
        if rows > height - _MIN_BODY_ROWS:
            self._max_rows = max(height - _MIN_BODY_ROWS - len(self.choices) + 1, 1)
        return super().draw(width, height)

    def _choice_rows(self, index: int, width: int) -> list[Row]:
        option, is_pointed = self._question.options[index], index == self._position
        margin = [*line([], width, pointed=is_pointed).margin, Segment(f"{index + 1}  ", ACCENT)]
        if self._question.multi_select:
            margin.append(Segment("[x] ", GOOD) if index in self._ticked else Segment("[ ] ", MUTED))
        rows = wrap([literal(option.label, ACCENT + STRONG if is_pointed else PLAIN)], width, margin)
        if option.description:
            rows += wrap([literal(option.description, MUTED)], width, [Segment(" " * width_of(margin))])
        return rows[: self._max_rows if is_pointed else 1] if self._max_rows else rows


async def ask_questions(chat: Chat, request: QuestionRequest) -> Answers:
    chat.view.ring(request.questions[0].question)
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
            chat.state.report(error)
    if plan != request.plan:
        chat.state.remember(plan)
        chat.state.flash("Your version of the plan is under ↑")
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
    question.hints["Esc"] = "interrupt the turn"
    return question
