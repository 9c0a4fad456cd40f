"""`/plan` and `/btw`: two ways to hear from the model while nothing changes."""

import asyncio

from rich.segment import Segment

from toh_cli.core import events
from toh_cli.core.commands import BTW, PLAN
from toh_cli.core.text import one_line
from toh_cli.render.markdown import AnswerBlock
from toh_cli.render.rows import MUTED, STRONG, Row
from toh_cli.tui.chat import Chat, SlashCommand
from toh_cli.tui.commands.conversation import mode
from toh_cli.tui.dialogs import Layout, Pager
from toh_cli.tui.drawing import TextBlock
from toh_cli.tui.status import spinner


class SideAnswer(Pager):
    """The answer to `/btw`, as it arrives."""

    is_animated = True

    def __init__(self, question: str) -> None:
        self._question = TextBlock(one_line(question, 200), STRONG)
        super().__init__("Side question", [self._question])
        self.hints = {"Esc": "cancel"}
        self._text = ""

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.TextDelta | events.Retrying):
            self._set_text(self._text + event.delta if isinstance(event, events.TextDelta) else "")

    def finish(self, answering: asyncio.Future[str]) -> None:
        if answering.cancelled() or answering.exception():
            self.close()
            return
        self._set_text(answering.result())
        self.is_animated, self.hints = False, {"Esc": "close; this is not kept"}
        self.redraw()

    def press(self, key: str) -> bool:
        is_early = self.is_animated and key in ("enter", "q", "question_mark")  # These would close it.
        return is_early or super().press(key)

    def draw(self, width: int, height: int) -> Layout:
        waiting = [Row([Segment("Answering", MUTED)], [spinner()])] if self.is_animated else []
        return Layout(super().draw(width, height - len(waiting)).above, waiting)

    def _set_text(self, text: str) -> None:
        self._text = text
        self._body.replace([self._question, AnswerBlock(text)] if text.strip() else [self._question])


async def plan(chat: Chat, task: str) -> None:
    await mode(chat, "plan")
    if task:
        chat.refresh()
        await chat.send(task)


async def btw(chat: Chat, typed: str) -> None:
    dialog = SideAnswer(typed)
    answering = asyncio.ensure_future(chat.agent.btw(chat.state.pastes.unfold(typed), dialog.show))
    answering.add_done_callback(dialog.finish)
    try:
        await chat.view.open(dialog)
    finally:
        answering.cancel()
    if answering.done():
        answering.result()  # A failure is reported, and the question returns to the editor.


COMMANDS = (
    SlashCommand(
        PLAN.name, PLAN.description, plan, (), PLAN.argument_hint, between_turns=True, is_replaceable=True
    ),
    SlashCommand(BTW.name, BTW.description, btw, (), BTW.argument_hint, is_replaceable=True),
)
