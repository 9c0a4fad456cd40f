"""A review's findings: for a terminal, a pipe, GitHub Actions, and the prompt that asks to fix them."""

from collections.abc import Iterable

import msgspec
from rich.segment import Segment

from toh_cli.core.events import Finding, TurnResult
from toh_cli.core.text import one_line, printable
from toh_cli.render.markdown import parse_markdown
from toh_cli.render.markdown.blocks import inline_spans
from toh_cli.render.rows import (
    ACCENT,
    BAD,
    DOT,
    INDENT,
    MARGIN,
    MUTED,
    STRONG,
    WARNING,
    Block,
    Row,
    literal,
    rows_of,
    wrap,
)

_STYLES = {"high": BAD, "medium": WARNING, "low": MUTED}
_ANNOTATIONS = {"high": "error", "medium": "warning", "low": "notice"}
_MAX_TITLE_LENGTH = 300
_DATA_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _DATA_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


class FindingBlock(Block, frozen=True):
    finding: Finding

    @property
    def content(self) -> str:
        return format_finding(self.finding)

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        finding, style = self.finding, _STYLES[self.finding.severity]
        yield from wrap(inline_spans(title_of(finding), STRONG), width, [Segment("● ", style)])
        place = [Segment(finding.severity, style), DOT, literal(place_of(finding), ACCENT)]
        yield from wrap(place, width, MARGIN)
        yield from rows_of(parse_markdown(finding.body, INDENT), width)


def findings_in(result: TurnResult) -> list[Finding]:
    return msgspec.convert(result.data["findings"], list[Finding]) if result.data else []


def title_of(finding: Finding) -> str:
    return one_line(finding.title, _MAX_TITLE_LENGTH)


def place_of(finding: Finding) -> str:
    return f"{one_line(finding.path, 4096)}:{finding.line}"


def format_finding(finding: Finding) -> str:
    """Starts with `path:line:` like a compiler's message, so that an editor can jump to it."""
    body = "".join(f"\n{INDENT}{line}".rstrip(" ") for line in printable(finding.body).strip().splitlines())
    return f"{place_of(finding)}: {finding.severity}: {title_of(finding)}{body}"


def as_markdown(findings: Iterable[Finding]) -> str:
    parts = (
        f"**{n}. {title_of(each)}** ({each.severity}, {place_of(each)})\n\n{printable(each.body).strip()}"
        for n, each in enumerate(findings, 1)
    )
    return "\n\n".join(parts) or "No findings."


def as_annotation(finding: Finding) -> str:
    """One line, so that nothing in the model's text can start a workflow command of its own."""
    properties = {"file": printable(finding.path), "line": str(finding.line), "title": title_of(finding)}
    listed = ",".join(f"{name}={value.translate(_PROPERTY_ESCAPES)}" for name, value in properties.items())
    return f"::{_ANNOTATIONS[finding.severity]} {listed}::{format_finding(finding).translate(_DATA_ESCAPES)}"
