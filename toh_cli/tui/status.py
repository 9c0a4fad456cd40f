"""What is shown around the editor: the work in progress, the queue, and the footer."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from rich.segment import Segment

from toh_cli.core import events
from toh_cli.core.errors import TohError
from toh_cli.core.options import AgentMode
from toh_cli.core.paths import follow_git_pointer, repository_root, short_path
from toh_cli.core.text import plural
from toh_cli.render.formatting import format_cost, format_seconds, format_share, format_tokens
from toh_cli.render.rows import (
    ACCENT,
    BAD,
    DEFINITION,
    GOOD,
    INDENT,
    MUTED,
    PLAIN,
    STRONG,
    WARNING,
    Row,
    Spans,
    dotted,
    width_of,
)
from toh_cli.tui.drawing import line, phrase, spinner, spread

if TYPE_CHECKING:
    from toh_cli.agent.agent import Agent

_FLASH_SECONDS = 2.5
_MAX_QUEUE_ROWS = 4
_MIN_TIMED_STEP = 0.05  # Seconds. A reply that arrives at once has no speed to speak of.
_PHASES: dict[type, str] = {
    events.StepStarted: "Working",
    events.ReasoningDelta: "Thinking",
    events.TextDelta: "Writing",
    events.ToolCallDelta: "Preparing a call",
    events.ToolCallStarted: "Running",
    events.CheckStarted: "Checking",
    events.AttemptUpdated: "Attempting",
    events.CompactionStarted: "Compacting",
    events.CompactionFinished: "Working",
}

_MODE_STYLES = {
    "read-only": DEFINITION,
    "ask": PLAIN,
    "auto": GOOD,
    "plan": ACCENT + STRONG,
    "full": BAD + STRONG,
}
_NEARLY_FULL = 0.7
_ONE_LINE_WIDTH = 130  # Decided by width alone, so that the editor stays put as stats arrive.


class Activity:
    """What a turn is doing, as far as its events tell."""

    def __init__(self) -> None:
        self.phase = "Working"
        self._started = time.monotonic()
        self._attempt = 0
        self._retry_at = 0.0

    def update(self, event: events.Event) -> None:
        self.phase = _PHASES.get(type(event), self.phase)
        if type(event) is events.Retrying:
            self.phase, self._attempt = "Working", event.attempt
            self._retry_at = time.monotonic() + event.delay

    def row(self, width: int, can_move_to_background: bool = False) -> Row:
        now = time.monotonic()
        phase = Segment(self.phase, ACCENT)
        if now < self._retry_at:
            phase = Segment(f"Retry {self._attempt} in {math.ceil(self._retry_at - now)}s", WARNING)
        details = [format_seconds(int(now - self._started)), "Esc to interrupt"]
        if can_move_to_background:  # In tmux, Ctrl+B is the prefix.
            details.append(f"{'/bg' if 'TMUX' in os.environ else 'Ctrl+B'} to move to the background")
        parts = dotted([[phase], *([Segment(detail, MUTED)] for detail in details)])
        return line(parts, width, [spinner()])


class FooterInfo(Struct, kw_only=True):
    """What the footer shows. Unknown values are left out."""

    folder: Path
    branch: str = ""
    model: str | None = None  # Empty when none is usable.
    thinking: str = ""
    mode: AgentMode | None = None
    context_tokens: int = 0
    context_window: int = 0
    window_is_guess: bool = False
    cache_hit_rate: float | None = None
    cost: float | None = None
    cost_is_estimate: bool = False
    speed: float | None = None  # Output tokens a second, in the last step.
    jobs: int = 0
    subagents: int = 0


class Status:
    """What stands around the editor. The caller redraws after a change."""

    def __init__(self, agent: Agent) -> None:
        self.footer = FooterInfo(folder=agent.cwd)
        self.title = ""
        self.activity: Activity | None = None
        self._agent = agent
        self._flash = ""
        self._flash_until = 0.0

    def flash(self, message: str) -> None:
        """Show a message for a moment."""
        self._flash, self._flash_until = message, time.monotonic() + _FLASH_SECONDS

    @property
    def flashed(self) -> str:
        return self._flash if time.monotonic() < self._flash_until else ""

    def refresh(self) -> None:
        """After a command or a turn. This reads the settings, for the model that the next turn will use."""
        agent, footer = self._agent, self.footer
        try:
            route, thinking = agent.route, agent.thinking
        except TohError:  # The next turn says what is wrong.
            footer.model, footer.thinking, footer.context_window = "", "", 0
        else:
            footer.model, footer.thinking = route.model.id, "" if thinking == "omit" else thinking
            footer.context_window = route.model.context_window
            footer.window_is_guess = route.model.window_is_guess
            footer.cost_is_estimate = route.price_is_stale
        self._count()

    def update(self, event: events.Event) -> bool:
        """Follow a turn. Returns whether the footer has changed."""
        if self.activity:
            self.activity.update(event)
        if type(event) is events.TurnStarted and event.model != self.footer.model:
            self.refresh()  # A command has chosen another model for its turn.
        elif type(event) is events.StepFinished:
            self.footer.speed = event.output / event.seconds if event.seconds > _MIN_TIMED_STEP else None
        elif self.footer.mode == self._agent.mode:  # An approval can switch it.
            return False
        self._count()
        return True

    def footer_rows(self, width: int) -> list[Row]:
        self.footer.jobs = sum(job.is_running for job in self._agent.jobs())
        self.footer.subagents = len(self._agent.subagents())
        return footer_rows(self.footer, width)

    def activity_rows(self, width: int) -> list[Row]:
        return [self.activity.row(width, self._agent.can_move_to_background)] if self.activity else []

    def queue_rows(self, width: int) -> list[Row]:
        queued, rows = self._agent.queued, []
        for draft, is_steering in queued[:_MAX_QUEUE_ROWS]:
            when = Segment("at the next step" if is_steering else "after this turn", MUTED)
            rows.append(Row(spread([phrase(draft)], [when], width - len(INDENT)), [Segment("↳ ", MUTED)]))
        if len(queued) > _MAX_QUEUE_ROWS:
            rows.append(line([Segment(f"and {len(queued) - _MAX_QUEUE_ROWS} more", MUTED)], width))
        return rows

    def _count(self) -> None:
        """Bring up to date what a step can change."""
        agent, footer, usage = self._agent, self.footer, self._agent.session.usage
        footer.branch, footer.mode, footer.cost = current_branch(agent.cwd), agent.mode, agent.session.cost
        footer.cache_hit_rate = usage.cache_hit_rate if usage.prompt else None
        with suppress(TohError):  # There is no usable model.
            footer.context_tokens = agent.context_tokens()


def footer_rows(info: FooterInfo, width: int) -> list[Row]:
    room = width - len(INDENT)
    mode = [Segment(f"{info.mode} mode", _MODE_STYLES[info.mode])] if info.mode else []
    model, stats = _model(info), [[stat] for stat in _stats(info)]
    if width >= _ONE_LINE_WIDTH:
        right = dotted([*stats, model, mode])
        return [line(spread(_location(info, room - width_of(right)), right, room), width)]
    while len(stats) > 1 and width_of(dotted([*stats, mode])) > room:
        stats.pop()
    return [
        line(spread(_location(info, room - width_of(model)), model, room), width),
        line(spread(dotted(stats), mode, room), width),
    ]


def current_branch(folder: Path) -> str:
    """Read from git's own files, which is a hundred times faster than running it."""
    if not (root := repository_root(folder)):
        return ""
    try:
        git = follow_git_pointer(root / ".git") or root / ".git"
        head = (git / "HEAD").read_text().strip()
    except (OSError, ValueError):
        return ""
    return head.removeprefix("ref: refs/heads/") if head.startswith("ref:") else head[:7]


def _location(info: FooterInfo, room: int) -> Spans:
    branch = f" ({info.branch})" if info.branch else ""
    whole = [phrase(short_path(info.folder) + branch, MUTED)]
    return whole if width_of(whole) + len(INDENT) <= room else [phrase(info.folder.name + branch, MUTED)]


def _model(info: FooterInfo) -> Spans:
    if info.model == "":
        return [Segment("no model", WARNING)]
    thinking = f"thinking {info.thinking}" if info.thinking else ""
    return dotted([[phrase(info.model or "")], [Segment(thinking, MUTED)]])


def _stats(info: FooterInfo) -> Iterator[Segment]:
    """The most useful first, since the last are dropped where there is no room."""
    for noun, count in (("job", info.jobs), ("subagent", info.subagents)):
        if count:
            yield Segment(plural(count, noun), ACCENT)
    if info.context_window:
        share = info.context_tokens / info.context_window
        window = ("~" if info.window_is_guess else "") + format_tokens(info.context_window)
        fill = f"context {format_tokens(info.context_tokens)}/{window} ({format_share(share)})"
        yield Segment(fill, WARNING if share > _NEARLY_FULL else MUTED)
    if info.cost is not None:
        yield Segment(format_cost(info.cost, info.cost_is_estimate), MUTED)
    if info.cache_hit_rate is not None:
        yield Segment(f"{format_share(info.cache_hit_rate)} cached", MUTED)
    if info.speed:
        yield Segment(f"{info.speed:,.0f} tok/s", MUTED)
