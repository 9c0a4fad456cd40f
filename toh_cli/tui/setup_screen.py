"""What the set-up screens are built from: a page of items to run, and the chat's prompter."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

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
from toh_cli.render.rows import ACCENT, MARGIN, MUTED, STRONG, Block, Row, literal, wrap
from toh_cli.render.setup import MARKS
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Body, Menu, MenuItem, TextPrompt
from toh_cli.tui.drawing import TextBlock
from toh_cli.tui.pickers import Option, Picker

T = TypeVar("T")

Item = Option[Callable[[], Awaitable[object]]]  # An option that does something.


class Outcome(Block, frozen=True):
    status: str  # A key of `MARKS`.
    headline: Note
    notes: Sequence[Note] = ()

    @property
    def content(self) -> str:
        return "\n".join(map(_advice, (self.headline, *self.notes)))

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        mark, style = MARKS[self.status]
        yield from wrap([literal(_advice(self.headline))], width, [Segment(f"{mark} ", style)])
        for note in filter(None, map(_advice, self.notes)):
            yield from wrap([literal(note, MUTED)], width, MARGIN)


def done(headline: Note, *notes: Note) -> Outcome:
    return Outcome("ok", headline, notes)


def warning(headline: Note, *notes: Note) -> Outcome:
    return Outcome("warning", headline, notes)


def problem(error: TohError) -> Outcome:
    return Outcome("failed", error.message, [error.hint])


def _advice(note: Note) -> str:
    """These screens themselves offer what a hint's command would do, so that part is left out."""
    return note if isinstance(note, str) else note.advice


class Page(NamedTuple):
    title: str
    items: Sequence[Item]
    intro: Block | None = None
    enter: str = "choose"  # What Enter does.
    escape: str = "back"
    extra: Callable[[str], Sequence[Item]] = lambda typed: ()  # Items made from the search text.
    ends_at: Callable[[object], bool] = lambda result: False  # Of what an item has returned.


async def run_page(chat: Chat, build: Callable[[], Page], message: Outcome | None = None) -> object:
    """Run the items that the user chooses. Gives the result that ends the page, or None for Esc.

    The page is built anew each time, so it shows what is saved. An item's error or `Outcome` stands over it.
    """
    last = ""
    while True:
        page = build()
        body = [block] if (block := message or page.intro) else []
        start = next((item.value for item in page.items if item.label == last), None)
        picker = Picker(page.title, page.items, body=body, extra=page.extra, start=start)
        picker.hints |= {"Enter": page.enter, "Esc": page.escape}
        if (run := await chat.view.open(picker)) is None:
            return None
        last = next((item.label for item in page.items if item.value is run), "")
        try:
            result = await run()
        except TohError as error:
            result = problem(error)
        if page.ends_at(result):
            return result
        message = result if isinstance(result, Outcome) else None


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
        self._chat.note(done(headline, *notes))


class _SignInDialog(TextPrompt):
    """Stays up while the user is in the browser."""

    def __init__(self, title: str, prompt: AuthPrompt, opened: bool, copy: Callable[[str], None]) -> None:
        where = "Go on in your browser. If it did not open, use this link." if opened else "Open this link."
        code = [TextBlock(f"Enter the code {prompt.code} there.", STRONG)] if prompt.code else []
        body: Body = [where, _Link(prompt.url, gap=False), *code]
        placeholder = "Browser elsewhere? Paste the address it ends at"
        # What comes back holds a code that is as good as a key.
        super().__init__(title, body, placeholder=placeholder, secret=True, check=prompt.paste or str)
        self.hints = {"Ctrl+Y": "copy the link", "Ctrl+U": "clear", "Esc": "cancel"}
        self.keys |= {
            "ctrl+y": lambda: copy(prompt.url),
            "enter": lambda: self._confirm() if self._text else None,
        }
        if not prompt.paste:
            self.field = None
            del self.hints["Ctrl+U"]

    def _accept(self) -> None:
        self._messages = [done("Finishing the sign-in…")]


class _Link(Block, frozen=True):
    """Every line of it can be clicked, in a terminal that has hyperlinks."""

    url: str

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        return wrap([literal(self.url, ACCENT + Style(link=printable(self.url)))], width, MARGIN, words=False)
