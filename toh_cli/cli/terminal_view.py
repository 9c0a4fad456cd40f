"""A turn on a terminal: finished blocks go to the scrollback, and only a short tail is redrawn."""

import asyncio
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.segment import Segment, Segments

from toh_cli.cli.output import console
from toh_cli.core.events import Event, TurnResult
from toh_cli.core.messages import Message
from toh_cli.render.feed import Feed, FrameThrottle, blocks_of
from toh_cli.render.formatting import format_seconds
from toh_cli.render.history import is_shown, steps_of
from toh_cli.render.rows import ACCENT, MUTED, Row, Spans, rows_of, segments_of, text_of
from toh_cli.sessions.session import Summary

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_SPINNER_SECONDS = 0.1


class TerminalView:
    def __init__(self) -> None:
        self._console = console()
        self._feed = Feed(append_only=True)
        self._throttle = FrameThrottle(self._draw)
        self._began = time.monotonic()
        self._at_top = True  # Whether the next block needs no gap above it.
        self._spinner_timer: asyncio.TimerHandle | None = None
        self._tail = Segments([])
        self._live: Live | None = None

    def close(self) -> None:
        self._feed.end_turn()
        self._stop()

    def show(self, event: Event) -> None:
        self._feed.show(event)
        if isinstance(event, TurnResult):
            self._stop()
        elif self._live:
            self._throttle.request()
        else:
            self._start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._stop()
        yield
        self._console.line()
        self._at_top = True
        self._start()

    def _start(self) -> None:
        self._live = Live(
            self._tail,
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._live.start()
        self._spin()

    def _stop(self) -> None:
        self._throttle.cancel()
        if self._spinner_timer:
            self._spinner_timer.cancel()
        live, self._live = self._live, None
        self._draw()
        if live:
            live.stop()

    def _spin(self) -> None:
        self._throttle.request()
        self._spinner_timer = asyncio.get_running_loop().call_later(_SPINNER_SECONDS, self._spin)

    def _draw(self) -> None:
        _, committed, live = self._feed.take()
        width, height = self._console.size
        rows = _with_code_unwrapped(rows_of(committed, width, at_top=self._at_top))
        self._at_top = self._at_top and not rows
        self._tail.segments = []
        if self._live:
            tail = rows_of(live, width, at_top=self._at_top)
            gap = [] if self._at_top and not tail else [Row()]
            tail += (*gap, self._spinner_row())
            # Rows that have left the screen could not be erased again.
            self._tail.segments = list(segments_of(tail[-max(height - 1, 1) :]))
        if rows:
            self._console.print(Segments(segments_of(rows)), crop=False)  # This redraws the tail too.
        elif self._live:
            self._live.refresh()

    def _spinner_row(self) -> Row:
        seconds = time.monotonic() - self._began
        mark = _SPINNER[int(seconds / _SPINNER_SECONDS) % len(_SPINNER)]
        return Row([Segment(format_seconds(int(seconds)), MUTED)], [Segment(f"{mark} ", ACCENT)])


def print_messages(messages: Iterable[Message | Summary]) -> None:
    """Print a stored conversation, with nothing folded."""
    out = console()
    steps = steps_of(filter(is_shown, messages))  # Lazy, so that one step at a time is in memory.
    blocks = (block for message, results in steps for block in blocks_of([message, *results], ""))
    for index, block in enumerate(blocks):
        rows = rows_of([block], out.width, at_top=not index, expanded=True)
        if out.is_terminal:
            out.print(Segments(segments_of(_with_code_unwrapped(rows))), crop=False)
        else:  # No line is wrapped. Rich is slow over many lines, even without styles.
            print("".join(map(_plain, rows)).removeprefix("\n"))


def _plain(row: Row) -> str:
    return row.joiner + text_of([*row.margin, *row.body] if row.joiner == "\n" else row.body)


def _with_code_unwrapped(rows: Iterable[Row]) -> list[Row]:
    """Rejoin wrapped code. When the terminal wraps a long command, it can be copied in one piece."""
    lines: list[tuple[Spans, list[Segment]]] = []
    for row in rows:
        if lines and row.joiner != "\n" and row.band == "code":
            lines[-1][1].extend((Segment(row.joiner), *row.body))
        else:
            lines.append((row.margin, list(row.body)))
    return [Row(body, margin) for margin, body in lines]
