"""Commands about what runs beside the conversation: jobs, subagents and side questions."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace
from rich.segment import Segment

from toh_cli.agent.agent import Agent
from toh_cli.core import events
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Image, UserMessage, UserPart
from toh_cli.core.text import one_line
from toh_cli.render.calls import ToolCallBlock
from toh_cli.render.feed import blocks_of
from toh_cli.render.markdown import AnswerBlock
from toh_cli.render.notices import user_blocks
from toh_cli.render.rows import MUTED, STRONG, Block, Row, rows_of
from toh_cli.tools.jobs import JobInfo
from toh_cli.tools.task import SubagentInfo
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Dialog, Layout, Pager
from toh_cli.tui.drawing import TextBlock, filled, rule, spinner
from toh_cli.tui.pickers import Option, OptionList

Running = JobInfo | SubagentInfo

_REFRESH_SECONDS = 0.5
_MAX_LIST_ROWS, _MAX_OUTPUT_ROWS = 5, 24
_MAX_MESSAGES = 30  # Of a subagent.


class JobList(Dialog[None]):
    """The list, over the end of the selected one's output. Scrolling back holds that output still."""

    def __init__(self, chat: Chat) -> None:
        super().__init__("Jobs")
        self.hints = {"↑↓": "move", "PgUp PgDn": "scroll", "X": "stop", "Esc": "close"}
        self._agent, self._tasks = chat.agent, chat.tasks
        self._list = OptionList(_options(chat.agent))
        self._output: Sequence[Block] = ()
        self._rows_below = 0
        self._page = 1
        self._refreshing = self._tasks.start(self._refresh())
        self.answer.add_done_callback(lambda _: self._refreshing.cancel())
        self.keys["x"] = self.keys["X"] = lambda: self._tasks.start(self._stop(self._selected))
        self.bind_steps("up", "down", self._move)
        self.bind_steps("shift+up", "shift+down", self._scroll)
        self.bind_steps("pageup", "pagedown", lambda pages: self._scroll(pages * self._page))

    @property
    def _selected(self) -> Running:
        return self._list.options[self._list.position].value

    def point_at(self, row: int) -> bool:
        if self._list.point_at(row):
            self._move(0)
        return False

    def draw(self, width: int, height: int) -> Layout:
        listed = self._list.draw(width, max(min(_MAX_LIST_ROWS, height // 3), 1))
        self._page = max(min(height - len(listed) - 1, _MAX_OUTPUT_ROWS), 1)
        rows = rows_of(self._output, width)
        self._rows_below = min(self._rows_below, max(len(rows) - self._page, 0))
        shown = rows[: len(rows) - self._rows_below][-self._page :]
        return Layout(below=[*listed, rule(width), *filled(shown, self._page)])

    def _scroll(self, rows: int) -> None:
        self._rows_below = max(self._rows_below - rows, 0)

    def _move(self, steps: int) -> None:
        self._list.move(steps)
        self._refreshing.cancel()
        self._output, self._rows_below = (), 0
        self._refreshing = self._tasks.start(self._refresh())

    async def _refresh(self) -> None:
        while options := _options(self._agent):
            same = (at for at, option in enumerate(options) if option.value.id == self._selected.id)
            self._list = OptionList(options, next(same, 0))
            if not self._rows_below:
                self._output = await self._output_of(self._selected)
            self.redraw()
            await asyncio.sleep(_REFRESH_SECONDS)
        self.close()

    async def _output_of(self, running: Running) -> Sequence[Block]:
        if isinstance(running, SubagentInfo):
            blocks = blocks_of(self._agent.redactor.redact_content(running.messages[-_MAX_MESSAGES:]))
            # A call with no result is still running.
            return [replace(b, interrupted=False) if isinstance(b, ToolCallBlock) else b for b in blocks]
        text = await self._agent.job_output(running.id)
        return [TextBlock(text) if text else TextBlock("No output.", MUTED)]

    async def _stop(self, running: Running) -> None:
        if isinstance(running, SubagentInfo):
            self._agent.stop_subagent(running.id)
        else:
            await self._agent.stop_job(running.id)


def _options(agent: Agent) -> list[Option[Running]]:
    """The subagents, then the running jobs, then the others, with the newest first."""
    jobs = sorted(agent.jobs(), key=lambda job: (not job.is_running, -job.id))
    return [
        *(Option[Running](each, f"Subagent: {each.prompt}", note="is running") for each in agent.subagents()),
        *(
            Option[Running](job, f"Job {job.id}: {job.command}", note=job.state, is_exact=True)
            for job in jobs
        ),
    ]


async def jobs(chat: Chat, _: str) -> None:
    if chat.agent.jobs() or chat.agent.subagents():
        await chat.view.open(JobList(chat))
    else:
        chat.flash("There are no jobs or subagents")


async def background(chat: Chat, _: str) -> None:
    if not chat.agent.move_to_background():
        chat.flash("There is no command to move to the background")


class SideAnswer(Pager):
    """The answer to `/btw`, as it arrives."""

    is_animated = True

    def __init__(self, question: str, files: Sequence[UserPart]) -> None:
        self._question = [TextBlock(one_line(question, 200), STRONG), *user_blocks(UserMessage((*files,)))]
        super().__init__("Side question", self._question)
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
        self.body.replace([*self._question, AnswerBlock(text)] if text.strip() else self._question)


async def btw(chat: Chat, typed: str) -> None:
    parts = await chat.parts_of(typed)
    texts = [part.text for part in parts if not isinstance(part, Image)]
    if len(texts) < len(parts):
        raise TohError("USAGE", "/btw takes no images.", "Ask it as a prompt.")
    dialog = SideAnswer(typed, parts[1:])
    answering = asyncio.ensure_future(chat.agent.btw("\n\n".join(texts), dialog.show))
    answering.add_done_callback(dialog.finish)
    try:
        await chat.view.open(dialog)
    finally:
        answering.cancel()
    if answering.done():
        answering.result()  # A failure is reported, and the question returns to the editor.
