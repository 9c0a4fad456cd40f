"""The chat view under Textual's pilot."""

from contextlib import asynccontextmanager
from pathlib import Path

from textual import events
from textual.geometry import Region

from support.chat_view import MODEL
from support.waiting import until
from toh_cli.config.settings import load_settings
from toh_cli.sessions import store
from toh_cli.tui import ChatStart
from toh_cli.tui.app import ChatApp
from toh_cli.tui.document import Document, session_blocks
from toh_cli.tui.terminal import KeyReader


class Screen:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def type(self, text):
        """As a terminal sends it: all at once, so `\\r` is Enter."""
        for event in KeyReader().feed(text.encode()):
            self.app.post_message(event)
        await self.pilot.pause(0)

    async def press(self, *keys):
        for key in keys:
            self.app.post_message(events.Key(key, None))
        await self.pilot.pause(0)

    async def paste(self, text):
        await self.type(f"\x1b[200~{text}\x1b[201~")

    def strips(self, widget):
        return widget.render_lines(Region(0, 0, *widget.outer_size))

    def text(self):
        """What is on the screen, as far as it has been laid out."""
        dock = self.app.dock
        parts = [self.app.transcript, dock.query_one("#above"), dock.query_one("#below")]
        transcript, above, below = ([strip.text for strip in self.strips(part)] for part in parts)
        typed = [strip.text for strip in self.strips(dock.editor)] if dock.editor.parent.display else []
        editor = [("  " if row else "› ") + line for row, line in enumerate(typed)]
        return "\n".join(line.rstrip() for line in (*transcript, *above, *editor, *below))

    async def shows(self, text):
        try:
            await until(lambda: text in self.text())
        except TimeoutError:
            raise AssertionError(f"{text!r} is not in\n{self.text()}") from None

    async def idle(self):
        await until(lambda: not (len(self.app.chat.tasks) or self.app.chat.agent.is_busy))
        self.app.transcript.flush()
        await self.pilot.pause(0)


@asynccontextmanager
async def chat_screen(size=(80, 24), session=None, first=(), typed=b"", with_picker=False, **options):
    start = ChatStart(MODEL | options, session or store.new_session(Path.cwd()), first, with_picker)
    app = ChatApp(start, load_settings().chat, Document(session_blocks(start.session)), [typed], [])
    async with app.run_test(size=size) as pilot:
        yield Screen(pilot)
    assert app.error is None
