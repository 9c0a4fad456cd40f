"""How a user's set-up is written: providers, models, and the files that toh has loaded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.segment import Segment
from rich.style import Style

from toh_cli.config.inventory import Item, Kind, State
from toh_cli.core.paths import short_path
from toh_cli.core.text import one_line, plural
from toh_cli.render.formatting import format_seconds, format_tokens
from toh_cli.render.rows import (
    ACCENT,
    BAD,
    GOOD,
    INDENT,
    MARGIN,
    MUTED,
    PLAIN,
    STRONG,
    WARNING,
    Block,
    Row,
    dotted_rows,
    literal,
    wrap,
)

if TYPE_CHECKING:
    from toh_cli.manage.endpoints import SmokeResult
    from toh_cli.manage.importing import PlannedProvider
    from toh_cli.manage.models import ProviderInfo
    from toh_cli.manage.refresh import ModelChanges
    from toh_cli.providers.route import Model, Price

Styled = tuple[str, Style]

BADGES = ("tools", "vision", "reasoning")
MARKS: dict[str, Styled] = {
    "ok": ("✓", GOOD),
    "warning": ("!", WARNING),
    "failed": ("✗", BAD),
    "skipped": ("-", MUTED),
}

NOUNS: dict[Kind, str] = {
    "instructions": "instruction file",
    "skill": "skill",
    "command": "command",
    "subagent": "subagent",
    "hook": "hook",
    "mcp": "MCP server",
    "rule": "rule",
    "variable": "variable",
}
STATE_MARKS: dict[State, Styled] = {
    "loaded": MARKS["ok"],
    "skipped": MARKS["skipped"],
    "untrusted": MARKS["warning"],
}
_MAX_NAME_LENGTH = 200


def context_window_text(model: Model) -> str:
    """`?` marks a guess."""
    return format_tokens(model.context_window) + ("?" if model.window_is_guess else "")


def guess_remark(model: Model) -> str:
    """Follows a context window's size, where there is room for more than a `?`."""
    return " (a guess)" if model.window_is_guess else ""


def price_text(price: Price | None) -> str:
    """Dollars for a million tokens in and out. `+` marks a price that doubles in peak hours."""
    return f"{price.input:.4g}, {price.output:.4g}{'+' if price.doubles_at_peak else ''}" if price else ""


def price_in_words(price: Price) -> str:
    return f"${price.input:.4g} in, ${price.output:.4g} out"


def key_cell(info: ProviderInfo) -> Styled:
    if info.account:
        return info.account, PLAIN
    if info.auth == "oauth":
        return "signed out", WARNING
    return _key(info.key_source, info.needs_key)


def planned_key(planned: PlannedProvider) -> Styled:
    variable = planned.draft.provider.table.key_env
    return _key("copied" if planned.key else variable and f"${variable}", planned.lacks_key)


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.0f}ms" if seconds < 1 else format_seconds(seconds)


def smoke_verdict(result: SmokeResult) -> list[str]:
    """For a test that passed: a headline, and what a limited result leaves open."""
    first = result.first_token_seconds
    waited = "" if first is None else f", first token after {milliseconds(first)}"
    headline = f"{result.provider} works over {result.api}{waited}. Compatibility: {result.tier}."
    if result.tier != "limited":
        return [headline]
    command = f"toh providers test {result.provider} --tools"
    return [
        headline,
        f"Limited means that it streams text, and tool calls are untried. `{command}` tries one.",
    ]


def changes_text(changes: ModelChanges) -> str:
    counts = ", ".join(f"{len(names):,} {kind}" for kind, names in changes.by_kind.items())
    return f"{plural(changes.total, 'model')}: {counts}."


def _key(source: str | None, missing: bool) -> Styled:
    if source:
        return source, PLAIN
    return ("missing", WARNING) if missing else ("not needed", MUTED)


class InventorySummary(Block, frozen=True):
    items: Sequence[Item]

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        loaded = Counter(item.kind for item in self.items if item.state == "loaded")
        states = Counter(item.state for item in self.items)
        counts = ", ".join(plural(loaded[kind], noun) for kind, noun in NOUNS.items() if loaded[kind])
        counts = counts or "nothing"
        wordings = (  # The first that fits on one line is used.
            (f"Loaded {counts}", "skipped (toh doctor)", "waiting for /trust"),
            (counts.replace(" file", ""), "skipped", "to /trust"),
            (f"{states['loaded']:,} loaded", "skipped (toh doctor)", "waiting for /trust"),
        )
        for text, skipped, untrusted in wordings:
            others = ((states["skipped"], skipped), (states["untrusted"], untrusted))
            rest = ([Segment(f"{count:,} {words}", WARNING)] for count, words in others if count)
            rows = dotted_rows([[Segment(text, MUTED)], *rest], width)
            if len(rows) == 1 and len(INDENT + text) <= width:
                break
        return rows


class InventoryBlock(Block, frozen=True):
    """Each kind under its heading. `empty` is shown when there are no items."""

    items: Sequence[Item]
    root: Path
    empty: str = ""

    @property
    def content(self) -> str:
        return "\n".join(f"{item.name} {item.path} {remarks(item)}" for item in self.items) or self.empty

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        if not self.items:
            yield from wrap([literal(self.empty)], width, MARGIN)
        for number, (heading, items) in enumerate(by_kind(self.items).items()):
            if number:
                yield Row()
            yield from wrap([Segment(heading, STRONG)], width, MARGIN)
            for item in items:
                mark, style = STATE_MARKS[item.state]
                place = short_path(item.path, self.root)
                name = place if item.kind == "instructions" else one_line(item.name, _MAX_NAME_LENGTH)
                file = [] if name == place else [Segment(INDENT), literal(place, MUTED)]
                yield from wrap([literal(name, ACCENT), *file], width, [*MARGIN, Segment(f"{mark} ", style)])
                if text := remarks(item):
                    yield from wrap([literal(text)], width, [Segment(INDENT * 3)])


def by_kind(items: Iterable[Item]) -> dict[str, list[Item]]:
    """The items, grouped under the heading of their kind."""
    groups: dict[Kind, list[Item]] = {kind: [] for kind in NOUNS}
    for item in items:
        groups[item.kind].append(item)
    return {f"{NOUNS[kind][0].upper()}{NOUNS[kind][1:]}s": group for kind, group in groups.items() if group}


def remarks(item: Item) -> str:
    """The state unless it is loaded, the reason, and the fields that toh ignores."""
    state = {"loaded": "", "skipped": "skipped", "untrusted": "waiting for trust"}[item.state]
    ignored = f"ignores {', '.join(item.ignored)}" if item.ignored else ""
    status = ": ".join(filter(None, (state, item.reason)))
    return "; ".join(filter(None, (status, ignored)))
