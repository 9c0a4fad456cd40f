"""What the set-up screens are built from: a list of items to run, and the chat's prompter."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from rich.segment import Segment
from rich.style import Style

from toh_cli.config.settings import Settings
from toh_cli.core.errors import TohError
from toh_cli.core.text import printable
from toh_cli.manage.login import sign_in_title
from toh_cli.manage.models import Note
from toh_cli.manage.setup import Answer
from toh_cli.providers.oauth import AuthPrompt
from toh_cli.providers.provider import Provider
from toh_cli.render.rows import (
    ACCENT,
    BAD,
    GOOD,
    MARGIN,
    MUTED,
    STRONG,
    WARNING,
    Block,
    Row,
    Spans,
    literal,
    rows_of,
    wrap,
)
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Body, Dialog, Excerpt, Field, Layout, Menu, MenuItem, Option, TextPrompt
from toh_cli.tui.drawing import BLANK, TextBlock, phrase
from toh_cli.tui.pickers import Picker

T = TypeVar("T")

_MARKS = {"✓": GOOD, "!": WARNING, "✗": BAD}

Handler = Callable[[], Awaitable[object]]


class Outcome(Block, frozen=True):
    mark: str
    headline: str
    notes: Sequence[str] = ()

    @property
    def content(self) -> str:
        return "\n".join([self.headline, *self.notes])

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        yield from wrap([literal(self.headline)], width, [Segment(f"{self.mark} ", _MARKS[self.mark])])
        for note in filter(None, self.notes):
            yield from wrap([literal(note, MUTED)], width, MARGIN)


def done(headline: str, notes: Iterable[Note] = ()) -> Outcome:
    return Outcome("✓", headline, [_advice(note) for note in notes])


def warning(headline: str, *notes: Note) -> Outcome:
    return Outcome("!", headline, [_advice(note) for note in notes])


def problem(error: TohError) -> Outcome:
    return Outcome("✗", error.message, [error.hint.advice])


def _advice(note: Note) -> str:
    """These screens themselves offer what a hint's command would do, so that part is left out."""
    return note if isinstance(note, str) else note.advice


class ScreenItem(Option[Handler], frozen=True):
    """An option that does something, and whose note can call for attention."""

    note_style: Style = MUTED

    def aside(self, width: int) -> Spans:
        return [phrase(self.note, self.note_style)]


class Screen:
    """Shows its items, runs the chosen one, and comes back until the user leaves.

    The items are read anew each time, so they always show what is saved.
    """

    enter_label = "choose"  # What Enter does.
    escape_label = "back"  # What Esc does.

    def __init__(self, chat: Chat) -> None:
        self.chat, self.prompter = chat, ChatPrompter(chat)
        self.messages: Body = ()  # What the last handler has to show, over the items.
        self.finished = False

    @property
    def settings(self) -> Settings:
        return self.chat.agent.settings

    def title(self) -> str:
        raise NotImplementedError

    def items(self) -> Sequence[ScreenItem]:
        raise NotImplementedError

    def intro(self) -> Body:
        return ()

    def extra(self, typed: str) -> Sequence[ScreenItem]:
        """Items made from the search text."""
        return ()

    def handled(self, result: object) -> None:
        """Called with what the chosen item's handler returned."""

    async def run(self) -> None:
        last = ""
        while not self.finished:
            items = self.items()
            picker = Picker(
                self.title(),
                items,
                body=self.messages or self.intro(),
                extra=self.extra,
                start=next((item.value for item in items if item.label == last), None),
            )
            picker.hints |= {"Enter": self.enter_label, "Esc": self.escape_label}
            if (handler := await self.chat.view.open(picker)) is None:
                return
            last, self.messages = next((item.label for item in items if item.value is handler), ""), ()
            try:
                self.handled(await handler())
            except TohError as error:
                self.messages = [problem(error)]


class ChatPrompter:
    """Asks the questions of the set-up flow in dialogs. Esc backs out of each."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self.client = chat, chat.agent.http

    @property
    def settings(self) -> Settings:
        return self._chat.agent.settings

    async def text(
        self,
        title: str,
        help: Sequence[str],
        check: Callable[[str], object],
        *,
        default: str = "",
        placeholder: str = "",
        secret: bool = False,
        error: TohError | None = None,
    ) -> str | None:
        def check_in_view(typed: str) -> None:
            try:
                check(typed)
            except TohError as invalid:
                invalid.hint = invalid.hint.advice or "Correct it, or go back with Esc."
                raise

        body: Body = [problem(error)] if error else [TextBlock(text, MUTED) for text in help]
        prompt = TextPrompt(
            title, body, text=default, placeholder=placeholder, secret=secret, check=check_in_view
        )
        prompt.hints = {"Enter": "confirm", "Ctrl+U": "clear", "Esc": "back"}
        return await self._chat.view.open(prompt)

    async def choose(
        self, title: str, answers: Sequence[Answer[T]], error: TohError | None = None
    ) -> T | None:
        body = [problem(error)] if error else []
        if not answers[0].key:
            options = [Option(answer.value, answer.label, answer.detail) for answer in answers]
            return await self._chat.view.open(Picker(title, options, body=body))
        menu = Menu(title, body, [MenuItem(answer.key, answer.label, answer.value) for answer in answers])
        menu.hints["Esc"] = "back"
        return await self._chat.view.open(menu)

    async def wait(self, label: str, work: Awaitable[T]) -> T | None:
        return await self._chat.wait(label, work)

    async def wait_for_sign_in(
        self, provider: Provider, prompt: AuthPrompt, opened: bool, task: asyncio.Future[Any]
    ) -> None:
        dialog = _SignInDialog(sign_in_title(provider) or provider.name, prompt, opened, self._chat.view.copy)
        task.add_done_callback(lambda _: dialog.close())
        await self._chat.view.open(dialog)

    def notify(self, headline: Note, *notes: Note) -> None:
        self._chat.note(done(_advice(headline), notes))


class _SignInDialog(Dialog[None]):
    """Stays up while the user is in the browser."""

    def __init__(self, title: str, prompt: AuthPrompt, opened: bool, copy: Callable[[str], None]) -> None:
        super().__init__(title)
        self.hints = {"Ctrl+Y": "copy the link", "Esc": "cancel"}
        if prompt.paste:  # What comes back holds a code that is as good as a key.
            self.field = Field(placeholder="Browser elsewhere? Paste the address it ends at", secret=True)
            self.hints = {"Ctrl+Y": "copy the link", "Ctrl+U": "clear", "Esc": "cancel"}
        where = "Go on in your browser. If it did not open, use this link." if opened else "Open this link."
        code = [TextBlock(f"Enter the code {prompt.code} there.", STRONG)] if prompt.code else []
        self._body = Excerpt([TextBlock(where), _Link(prompt.url, gap=False), *code])
        self._prompt, self._copy = prompt, copy
        self._text = ""
        self._messages: list[Outcome] = []

    def typed(self, text: str) -> None:
        self._text, self._messages = text, []

    def press(self, key: str) -> bool:
        if key == "ctrl+y":
            self._copy(self._prompt.url)
        elif key == "enter" and self._prompt.paste and self._text:
            try:
                self._prompt.paste(self._text.strip())
            except TohError as error:
                self._messages = [problem(error)]
            else:
                self._messages = [done("Finishing the sign-in…")]
        else:
            return self._body.press(key) or super().press(key)
        return True

    def draw(self, width: int, height: int) -> Layout:
        messages = rows_of(self._messages, width)
        body = self._body.draw(width, height - len(messages) - 1)
        return Layout([*body, BLANK] if self.field else body, messages)


class _Link(Block, frozen=True):
    """Every line of it can be clicked, in a terminal that has hyperlinks."""

    url: str

    @property
    def content(self) -> str:
        return self.url

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        return wrap([literal(self.url, ACCENT + Style(link=printable(self.url)))], width, MARGIN, words=False)
