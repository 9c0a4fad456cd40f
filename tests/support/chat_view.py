"""A chat without a screen: a view that keeps text, and answers dialogs key by key."""

from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from support.waiting import until
from toh_cli.render.notices import Fold, NoticeBlock, user_blocks
from toh_cli.render.rows import rows_of, text_of
from toh_cli.sessions import store
from toh_cli.tui import ChatStart
from toh_cli.tui.dialogs import Question
from toh_cli.tui.document import Document
from toh_cli.tui.opening import begin, create_chat

MODEL = {"provider": "deepseek-official", "model": "deepseek-v4-pro"}


def text_in(rows):
    return "\n".join(text_of(row.spans).rstrip() for row in rows)


def text_of_dialog(dialog, width):
    above, below = dialog.draw(width, 40)
    return f"{dialog.title}\n{text_in([*above, *below])}"


class PlainTranscript:
    def __init__(self):
        self.load(Document())

    def __str__(self):
        self._document.update()
        blocks = [entry.block for entry in self._document.entries if not isinstance(entry.block, Fold)]
        return text_in(rows_of(blocks, 200))

    def load(self, document):
        self._document, self._feed = document, document.feed
        self.show = self._feed.show

    def add_user(self, message):
        self._feed.add(*user_blocks(message))

    def add_note(self, note):
        self._feed.add(NoticeBlock(note) if isinstance(note, str) else note)

    def follow(self):
        pass


class PlainView:
    def __init__(self):
        self.transcript = PlainTranscript()
        self.draft = ""
        self.theme_name = "auto"
        self.captures_mouse = True
        self.dialog = None
        self.copied = []
        self.rung = []

    async def open(self, dialog):
        self.dialog = dialog
        if isinstance(dialog, Question):
            dialog.typed(self.draft)
        try:
            return await dialog.answer
        finally:
            self.dialog = None

    async def asked(self):
        """The open dialog, once there is one."""
        return await until(lambda: self.dialog and not self.dialog.answer.done() and self.dialog)

    async def question(self, width=100):
        """The open dialog as text."""
        return text_of_dialog(await self.asked(), width)

    async def press(self, *keys):
        for key in keys:
            (await self.asked()).press(key)

    async def answer(self, text):
        """Put `text` in the dialog's field, and press Enter."""
        (await self.asked()).typed(text)
        await self.press("enter")

    async def typing_pause(self):
        pass

    def copy(self, text):
        self.copied.append(text)

    def ring(self, message):
        self.rung.append(message)

    def redraw(self):
        pass

    def leave(self):
        pass


@asynccontextmanager
async def plain_chat(session=None, first=(), stored=True, **options):
    """A chat in the working folder. Give `provider=None, model=None` to leave the model to the settings."""
    start = ChatStart(MODEL | options, session or store.new_session(Path.cwd(), stored), first)
    async with started_chat(start) as chat:
        yield chat


@asynccontextmanager
async def started_chat(start):
    chat = create_chat(start, PlainView())
    await chat.show_branch()
    await begin(chat)
    chat.ready.set()
    async with aclosing(chat):
        yield chat


async def settled(chat):
    """The transcript, once everything that was started has ended."""
    await until(lambda: not (len(chat.tasks) or chat.agent.is_busy))
    return str(chat.view.transcript)


async def say(chat, draft):
    chat.submit(draft)
    return await settled(chat)
