"""What the model can put to the user: a plan to approve, and questions to answer."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

Words = Annotated[str, Meta(pattern=r"\S")]


class PlanRequest(Struct, frozen=True):
    call_id: str
    plan: str  # Markdown.


class PlanResponse(Struct, frozen=True):
    mode: Literal["ask", "auto"] | None = None  # The mode to carry it out in. None sends it back.
    plan: str = ""  # The plan as the user has edited it.
    feedback: str = ""


class Choice(Struct, frozen=True):
    label: Words
    description: str = ""


class UserQuestion(Struct, frozen=True):
    question: Words
    header: str = ""  # A word or two.
    options: Annotated[tuple[Choice, ...], Meta(max_length=9)] = ()
    multi_select: bool = False

    def read(self, typed: str) -> list[str]:
        """The labels of the options that `typed` numbers, as in "1, 3". Any other text is a free answer."""
        labels = {str(number): option.label for number, option in enumerate(self.options, 1)}
        numbers = dict.fromkeys(typed.replace(",", " ").split())
        if numbers and numbers.keys() <= labels.keys() and (self.multi_select or len(numbers) == 1):
            return [labels[number] for number in numbers]
        return [typed.strip()]


class QuestionRequest(Struct, frozen=True):
    call_id: str
    questions: tuple[UserQuestion, ...]


# For each question, the chosen labels and the user's own words. None declines them all.
Answers = Sequence[str | Sequence[str]] | None

Answer = Callable[[QuestionRequest], Answers | Awaitable[Answers]]
ReviewPlan = Callable[[PlanRequest], PlanResponse | Awaitable[PlanResponse]]
