"""What the user is asked to allow, and what counts as an answer, in every front end alike."""

import math
import re
import time
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace
from rich.segment import Segment

from toh_cli.core.events import ApprovalRequest, ApprovalResponse
from toh_cli.core.text import exact_start, plural, visible
from toh_cli.render.diff import diff_rows, total_counts
from toh_cli.render.rows import (
    ACCENT,
    DOT,
    INDENT,
    MUTED,
    STRONG,
    WARNING,
    Block,
    Row,
    exact_rows,
    literal,
    revealed,
    wrap,
)

# Longer than a keyboard takes to start repeating a held key, which by default is up to 0.66 s.
_DELAY_SECONDS = 0.75
_KEYS_BY_WORD = {"yes": "y", "session": "s", "always": "a", "edit": "e", "no": "n"}
# The "no" of "no, use make" is dropped, but not that of "no new files".
_REFUSAL = re.compile(r"^(?:n\s|no?(?:[,.:;!]+|$))\s*", re.IGNORECASE)

# The answers to a plan, keyed by what to type. `PLAN_MODES` has the mode that each approval switches to.
PLAN_CHOICES = {
    "y": "Yes, and ask before each edit and command",
    "auto": "Yes, in auto mode",
    "e": "Edit the plan",
    "n": "No, keep planning",
}
PLAN_MODES: dict[str, Literal["ask", "auto"]] = {"y": "ask", "auto": "auto"}

_MAX_RULE_LENGTH, _MAX_SHORT_RULE_LENGTH = 160, 40


class EnterDelay:
    """Enter counts only once the question has been visible for a moment."""

    def __init__(self) -> None:
        self._started = math.inf

    def restart(self) -> None:
        self._started = time.monotonic()

    def accepts(self, pressed_at: float) -> bool:
        """An early Enter starts the delay again, so one that is held down never counts."""
        if pressed_at >= self._started + _DELAY_SECONDS:
            return True
        self.restart()
        return False


def answer_key(typed: str) -> str:
    """The key of the choice that `typed` names, if it is a whole answer: "y" for "Yes"."""
    word = typed.strip().lower()
    return _KEYS_BY_WORD.get(word, word)


def feedback_in(typed: str) -> str:
    """What a refusal tells the model to do instead."""
    return _REFUSAL.sub("", typed.strip())


class ApprovalBlock(Block, frozen=True):
    approval: ApprovalRequest

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        approval = self.approval
        title = [*revealed(_title(approval), STRONG)]
        if changes := approval.changes:
            title += (Segment("  "), *total_counts(changes))
        elif breaks := approval.subject.count("\n"):
            title += (DOT, Segment(plural(breaks + 1, "line"), MUTED))
        if approval.why:
            title += (DOT, *revealed(approval.why, WARNING))
        yield from wrap(title, width, [Segment("? ", WARNING + STRONG)])
        for change in changes:
            if approval.more_changes:
                yield from wrap(revealed(change.path.replace("\n", "\\n"), STRONG), width, [Segment(INDENT)])
            yield from diff_rows(change, width, is_exact=True)
        if approval.kind == "question":
            yield from wrap(revealed(approval.subject), width, [Segment(INDENT)])
        elif approval.kind not in ("read", "edit"):
            yield from exact_rows(approval.subject, width, "$ " if approval.kind == "command" else INDENT)


class ApprovalChoice(NamedTuple):
    key: str  # What to type for it.
    label: str
    response: ApprovalResponse | None  # None if the user is to edit the rule first.


def choices_for(approval: ApprovalRequest) -> list[ApprovalChoice]:
    """The answers that every front end offers. The last is "No"."""
    allow = ApprovalResponse(allow=True, allows_more=bool(approval.more_changes))
    rule = visible(approval.rule, keep="")
    choices = [ApprovalChoice("y", "Yes" if approval.kind == "question" else "Yes, once", allow)]
    if len(rule) > _MAX_SHORT_RULE_LENGTH and approval.rule == f"bash:{approval.subject}" and "*" not in rule:
        rule = "this exact command"  # Repeating a long command would crowd out the question.
    if rule:
        always = replace(allow, rule=approval.rule)
        short_rule = exact_start(rule, _MAX_SHORT_RULE_LENGTH)
        choices.append(
            ApprovalChoice("s", f"Yes, and allow {short_rule} for this session", replace(always, save=False))
        )
        if len(rule) <= _MAX_RULE_LENGTH:
            choices.append(ApprovalChoice("a", f"Yes, and always allow {rule}", always))
            choices.append(ApprovalChoice("e", "Yes, but edit that rule first", None))
        else:  # Shown in full, the rule would push the question off the screen.
            choices.append(ApprovalChoice("e", "Yes, and write a rule that always allows it", None))
    if approval.offers_auto:
        choices.append(ApprovalChoice("auto", "Yes, and switch to auto mode", replace(allow, mode="auto")))
    return [*choices, ApprovalChoice("n", "No", ApprovalResponse(allow=False))]


class KeyList(Block, frozen=True):
    """What can be typed in reply: each key, with its label and a remark."""

    choices: Sequence[tuple[str, str, str]]

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        column = max(len(key) for key, _, _ in self.choices)
        for key, label, remark in self.choices:
            margin = [Segment(f"{INDENT}{key:{column}}  ", ACCENT + STRONG)]
            yield from wrap([literal(label), literal(remark, MUTED)], width, margin)


def _title(approval: ApprovalRequest) -> str:
    match approval.kind:
        case "command":
            return "Run this command?"
        case "fetch":
            return "Fetch this address?"
        case "question":
            return f"{approval.tool} asks:"
        case "mcp":
            return f"Call {approval.tool}?"
        case "edit" if approval.more_changes:
            return f"Edit {len(approval.changes)} files?"
        case "read" | "edit":
            verb = "Write" if approval.tool == "write" else approval.kind.capitalize()
            path = approval.change.path if approval.change else approval.subject
            return verb + " " + path.replace("\n", "\\n") + "?"
