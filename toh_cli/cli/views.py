"""How the commands show providers, models, uploads and the results of checks."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.segment import Segment, Segments
from rich.style import Style

from toh_cli.cli.output import console, redactor
from toh_cli.core.paths import short_path
from toh_cli.core.text import one_line, printable
from toh_cli.providers.catalog import current_catalog
from toh_cli.render.formatting import format_bytes
from toh_cli.render.rows import ACCENT, BAD, MUTED, PLAIN, STRONG
from toh_cli.render.setup import (
    BADGES,
    MARKS,
    STATE_MARKS,
    by_kind,
    context_window_text,
    key_cell,
    milliseconds,
    planned_key,
    price_text,
    remarks,
    smoke_verdict,
)

if TYPE_CHECKING:
    from toh_cli.config.inventory import Item
    from toh_cli.manage.diagnostics import Check
    from toh_cli.manage.endpoints import SmokeResult
    from toh_cli.manage.importing import ImportPlan
    from toh_cli.manage.models import ListedModel, ProviderInfo
    from toh_cli.transports.images.uploads import RemoteFile

Cell = str | tuple[str, Style]
Line = Sequence[Cell]

_MAX_COLUMN_WIDTH = 52  # A longer cell shifts the rest of its line, and does not widen the column.
_MIN_WRAP_WIDTH = 24


def show_models(models: Sequence[ListedModel]) -> None:
    """On a narrow terminal the abilities shrink to their initials, and then the thinking levels go."""
    legend = ["* the default"] if any(listed.is_default for listed in models) else []
    if any(listed.model.window_is_guess for listed in models):
        legend.append("? a guess: run `toh refresh-catalog`, or `toh models set P/M --context-window N`")
    if any(listed.model.price and listed.model.price.doubles_at_peak for listed in models):
        legend.append("+ doubles in peak hours")
    lines = _model_lines(models, "ABILITIES", BADGES)
    if not _fits(lines):
        lines = _model_lines(models, "CAN", [badge[0].upper() for badge in BADGES])
        legend.append(", ".join(f"{badge[0].upper()} {badge}" for badge in BADGES))
    if not _fits(lines):
        lines = [line[:4] for line in lines]
    if (catalog := current_catalog()).is_stale and any(listed.model.source == "bundled" for listed in models):
        legend.append(str(catalog.stale_hint))
    _print_columns([*lines, [], *([(note, MUTED)] for note in legend)] if legend else lines)


def _model_lines(models: Sequence[ListedModel], abilities: str, badges: Sequence[str]) -> list[Line]:
    lines = [_heading("  MODEL", "CONTEXT", "$/M IN, OUT", abilities, "THINKING")]
    for provider, group in groupby(models, lambda listed: listed.provider):
        lines += [[(provider, STRONG)], *(_model_line(listed, badges) for listed in group)]
    return lines


def _model_line(listed: ListedModel, badges: Sequence[str]) -> Line:
    model = listed.model
    style = ACCENT if listed.is_default else MUTED if model.deprecated or model.hidden else PLAIN
    state = " (hidden)" if model.hidden else " (deprecated)" if model.deprecated else ""
    state += f" (like {model.guessed_from}?)" if model.guessed_from else ""
    capabilities = listed.capabilities
    pairs = zip(BADGES, badges, strict=True)
    shown = (badge if ability in capabilities else " " * len(badge) for ability, badge in pairs)
    cells = (
        f"{'*' if listed.is_default else ' '} {model.id}{state}",
        context_window_text(model),
        price_text(model.price),
        " ".join(shown).rstrip(),
        ",".join(model.thinking_levels),
    )
    return [(cell, style) for cell in cells]


def show_providers(providers: Sequence[ProviderInfo]) -> None:
    lines = [_heading("PROVIDER", "API", "KEY", "URL")]
    for info in providers:
        style = PLAIN if info.enabled else MUTED
        name = info.id if info.enabled else f"{info.id} (disabled)"
        lines.append([(name, style), (info.api, style), key_cell(info), (info.base_url or "none yet", style)])
    _print_columns(lines if _fits(lines) else [[line[0], *line[2:]] for line in lines])


def show_provider(info: ProviderInfo) -> None:
    facts: dict[str, Cell] = {
        "id": (info.id, STRONG),
        "name": info.name,
        "vendor": info.vendor,
        "enabled": "yes" if info.enabled else "no",
        "url": info.base_url or ("missing or invalid", BAD),
        "api": info.api,
        "auth": info.auth,
        "account" if info.account or info.auth == "oauth" else "key": key_cell(info),
        "stored in": (info.account and info.key_source) or "",
        "variables": ", ".join(info.key_variables),
        "headers": ", ".join(f"{name}: {value}" for name, value in info.headers.items()),
        "model settings": ", ".join(info.models),
    }
    _print_columns([[(label, MUTED), value] for label, value in facts.items() if value])


def show_smoke_test(result: SmokeResult) -> None:
    lines: list[Line] = [
        [MARKS[step.status], step.name, (milliseconds(step.seconds), MUTED), step.detail]
        for step in result.steps
    ]
    if result.ok:
        lines += [[sentence] for sentence in smoke_verdict(result)]
    _print_columns(lines)


def show_checks(checks: Sequence[Check]) -> None:
    lines: list[Line] = []
    for check in checks:
        lines.append([MARKS[check.status], check.name, check.detail])
        lines += [["", "", (hint, MUTED)] for hint in check.hint.splitlines()]
    _print_columns(lines)


def show_inventory(items: Sequence[Item], root: Path) -> None:
    for heading, group in by_kind(items).items():
        lines: list[Line] = [[""], [(heading, STRONG)]]
        for item in group:
            lines.append([STATE_MARKS[item.state], one_line(item.name, 200), short_path(item.path, root)])
            lines += [["", "", (text, MUTED)]] if (text := remarks(item)) else []
        _print_columns(lines)


def show_import_plan(plan: ImportPlan, stderr: bool) -> None:
    lines = [_heading("PROVIDER", "API", "KEY", "MODELS", "URL")]
    for planned in plan.providers:
        provider = planned.draft.provider
        models = str(len(provider.table.models))
        lines.append([provider.id, provider.api, planned_key(planned), models, provider.unchecked_url])
        lines += [[(f"  sends {name}: {value}", MUTED)] for name, value in provider.table.headers.items()]
    _print_columns(lines, stderr)


def show_uploads(files: Sequence[RemoteFile]) -> None:
    lines = [_heading("ID", "NAME", "SIZE", "EXPIRES")]
    for file in files:
        expiry = f"{datetime.fromtimestamp(file.expires_at):%Y-%m-%d %H:%M}" if file.expires_at else "never"
        lines.append([file.id, file.filename, format_bytes(file.bytes), expiry])
    _print_columns(lines)


def _heading(*titles: str) -> Line:
    return [(title, MUTED) for title in titles]


def _print_columns(lines: Sequence[Line], stderr: bool = False) -> None:
    """A line's last cell takes no part in the alignment, so a line of one cell is a heading.

    Rich's tables measure too slowly for thousands of models, and cut ids short in a pipe.
    On a terminal the last cell wraps at spaces, within its own column.
    """
    output, segments = console(stderr), []
    for *cells, last in _aligned(lines):
        indent, text = sum(cell_len(cell.text) for cell in cells), last.text
        room = output.width - indent
        if output.is_terminal and _MIN_WRAP_WIDTH <= room < len(text):
            parts = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
            text = f"\n{' ' * indent}".join(parts)
        segments += [*cells, Segment(text, last.style), Segment.line()]
    output.print(Segments(segments), crop=False)


def _fits(lines: Sequence[Line]) -> bool:
    """Whether no line would wrap. A pipe has room for anything."""
    output = console()
    return not output.is_terminal or max(map(Segment.get_line_length, _aligned(lines))) <= output.width


def _aligned(lines: Sequence[Line]) -> list[list[Segment]]:
    cleaned = [[_segment(cell) for cell in line or [""]] for line in lines]
    sizes = ([cell_len(cell.text) for cell in line[:-1]] for line in cleaned)
    widths = [min(max(column), _MAX_COLUMN_WIDTH) for column in zip_longest(*sizes, fillvalue=0)]
    for line in cleaned:
        while len(line) > 1 and not line[-1].text:
            line.pop()
        for place, (cell, width) in enumerate(zip(line[:-1], widths, strict=False)):
            line[place] = Segment(cell.text + " " * (max(width - cell_len(cell.text), 0) + 2), cell.style)
    return cleaned


def _segment(cell: Cell) -> Segment:
    text, style = (cell, None) if isinstance(cell, str) else cell
    return Segment(redactor.redact(text if text.isprintable() else " ".join(printable(text).split())), style)
