"""Asks on the controlling terminal, which is still there when stdin and stdout are pipes."""

from __future__ import annotations

import asyncio
import codecs
import os
import re
import termios
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from toh_cli.cli.output import say
from toh_cli.core.errors import TohError
from toh_cli.core.events import ApprovalRequest, ApprovalResponse
from toh_cli.core.questions import Answers, PlanRequest, PlanResponse, QuestionRequest
from toh_cli.core.text import printable
from toh_cli.render.approval import (
    PLAN_CHOICES,
    PLAN_MODES,
    ApprovalBlock,
    EnterDelay,
    KeyList,
    answer_key,
    choices_for,
    feedback_in,
)
from toh_cli.render.markdown import AnswerBlock
from toh_cli.render.markdown.blocks import inline_spans
from toh_cli.render.rows import ACCENT, MUTED, STRONG, WARNING, text_of
from toh_cli.tools.permissions.rules import parse_rule

_POLL_SECONDS = 0.03
_PROMPT = "› "
_ERASE_AFTER_PROMPT = f"\r\x1b[{len(_PROMPT)}C\x1b[K"
_BRACKETED_PASTE_ON, _BRACKETED_PASTE_OFF = "\x1b[?2004h", "\x1b[?2004l"
_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
# An escape sequence, the line ends that close the input, or one character.
_KEY = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|O.)|[\r\n]+\Z|.", re.DOTALL)
_LOCAL_FLAGS, _CONTROL_CHARACTERS = 3, 6  # Indexes into a terminal's attributes.


async def ask_approval(device: str, approval: ApprovalRequest) -> ApprovalResponse:
    """The end of input is a refusal."""
    advice = {} if approval.kind == "question" else {"n": ", or type what to do instead"}
    choices = [(key, label, advice.get(key, "")) for key, label, _ in choices_for(approval)]
    keys = [key for key, _, _ in choices]
    with suppress(EOFError), _line_editor(device) as editor:
        editor.console.print("", ApprovalBlock(approval), "")
        while True:
            editor.console.print(KeyList(choices))
            line = await editor.read_answer(keys)
            if answer := read_answer(line, approval):
                return answer
            if answer_key(line) == "e" and "e" in keys and (rule := await _edit_rule(editor, approval.rule)):
                return ApprovalResponse(allow=True, rule=rule)
    return ApprovalResponse(allow=False)


def _strip_markup(markdown: str) -> str:
    """Remove inline markup only. Block syntax, as in `> 5 retries`, stays part of the text."""
    return text_of(inline_spans(markdown))


async def ask_questions(device: str, request: QuestionRequest) -> Answers:
    """The end of input declines all the questions."""
    answers = []
    with suppress(EOFError), _line_editor(device) as editor:
        for question in request.questions:
            choices = [
                (str(number), _strip_markup(each.label), f"  {_strip_markup(each.description)}")
                for number, each in enumerate(question.options, 1)
            ]
            numbers = "numbers, as in 1 3" if question.multi_select else "a number"
            title = _strip_markup(question.question)
            typed = await _ask(editor, title, choices, f"Type {numbers}, or your own answer.")
            answers.append(question.read(typed))
        return answers
    return None


async def ask_about_plan(device: str, environment: dict[str, str], request: PlanRequest) -> PlanResponse:
    from toh_cli.tui.external import edit_text

    plan, choices = request.plan, [(key, label, "") for key, label in PLAN_CHOICES.items()]
    while True:
        line = "n"  # What the end of input means.
        with suppress(EOFError), _line_editor(device) as editor:
            editor.console.print("", AnswerBlock(plan))
            line = await _ask(editor, "Carry out this plan?", choices, "Or type what to change.")
        if (key := answer_key(line)) != "e":
            return PlanResponse(PLAN_MODES.get(key), plan, "" if key in PLAN_CHOICES else feedback_in(line))
        try:
            with open(device, "r+b", buffering=0) as terminal:  # noqa: ASYNC230
                plan = (await edit_text(plan, environment, terminal)).strip() or plan
        except (TohError, OSError) as error:
            say(f"toh: {error}")


def read_answer(line: str, approval: ApprovalRequest) -> ApprovalResponse | None:
    """None if the line is not an answer. Free text refuses the call, and goes to the model as feedback."""
    key = answer_key(line)
    for choice in choices_for(approval):
        if choice.key == key:
            return choice.response
    if len(key) <= 1 or approval.kind == "question":  # A stray key, or there is no call to refuse.
        return None
    return ApprovalResponse(allow=False, feedback=feedback_in(line))


async def _ask(editor: LineEditor, title: str, choices: list[tuple[str, str, str]], advice: str) -> str:
    editor.console.print(Text.assemble(("\n? ", WARNING + STRONG), (printable(title), STRONG)))
    if choices:
        editor.console.print(KeyList(choices), Text(f"  {advice}", MUTED))
    while not (line := (await editor.read_answer([key for key, _, _ in choices])).strip()):
        pass
    return line


async def _edit_rule(editor: LineEditor, rule: str) -> str:
    """Let the user edit the rule until it is valid. Empty if they erase it."""
    editor.console.print(Text("  Always allow, in this project (an empty line goes back):"))
    while rule := (await editor.read_line(rule)).strip():
        try:
            parse_rule(rule)
        except TohError as error:
            editor.warn(f"{error.message} {error.hint}")
        else:
            break
    return rule


class LineEditor:
    """Replaces the terminal's line editing, which hides when a line was typed and whether it was pasted."""

    def __init__(self, descriptor: int, console: Console) -> None:
        self.console = console
        self.began_earlier = False  # Whether the last line was begun before its prompt was shown.
        self._descriptor = descriptor
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._line = ""
        self._is_pasting = False

    def warn(self, message: str) -> None:
        self.console.print(Text(f"  {message}", WARNING))

    async def read_answer(self, keys: Container[str]) -> str:
        """Read a line. A line that names a choice counts only if it was begun after the question."""
        while answer_key(line := await self.read_line()) in keys and self.began_earlier:
            self.warn("That was typed before the question. Please answer again.")
        return line

    async def read_line(self, text: str = "") -> str:
        """Complete lines that were typed ahead are dropped. An unfinished one starts this line."""
        self._line = text
        self._edit(re.split(r"[\r\n]", self._read())[-1])
        self.began_earlier = bool(self._line)
        self._prompt()
        delay = EnterDelay()
        delay.restart()
        try:
            while True:
                # A blocked thread could not be cancelled, and on macOS the event loop cannot watch /dev/tty.
                await asyncio.sleep(_POLL_SECONDS)
                if not (keys := self._read()):
                    continue
                is_entered = self._edit(keys)
                self._show_line()
                if is_entered and delay.accepts(time.monotonic()):
                    return self._line
                if is_entered and self._line:
                    self.console.line()
                    self.warn("Too soon after the question. Please answer again.")
                    self._line = text or (self._line if " " in self._line.strip() else "")
                    self._prompt()
        finally:
            self.console.line()

    def _read(self) -> str:
        data = b""
        with suppress(BlockingIOError):
            while more := os.read(self._descriptor, 4096):
                data += more
            raise EOFError
        return self._decoder.decode(data)

    def _edit(self, keys: str) -> bool:
        """Apply `keys` to the line. Returns whether they end with Enter; an earlier line end is pasted."""
        is_entered = False
        for found in _KEY.finditer(keys):
            key = found[0]
            if key in (_PASTE_START, _PASTE_END):
                self._is_pasting = key == _PASTE_START
            elif key[0] in "\r\n" and found.end() == len(keys) and not self._is_pasting:
                is_entered = True
            elif key in ("\x7f", "\b"):
                self._line = self._line[:-1]
            elif key == "\x15":  # Ctrl+U
                self._line = ""
            elif key == "\x17":  # Ctrl+W
                self._line = re.sub(r"\S*\s*\Z", "", self._line, count=1)
            elif key == "\x04" and not self._line:  # Ctrl+D
                raise EOFError
            elif key.isprintable() or key.isspace():
                self._line += key if key.isprintable() else " "
            self.began_earlier = self.began_earlier and bool(self._line)
        return is_entered

    def _prompt(self) -> None:
        self.console.print(Text(_PROMPT, ACCENT), end="")
        self._show_line()

    def _show_line(self) -> None:
        """A long line shows its end, since a row that has wrapped could not be erased."""
        room = max(self.console.width - len(_PROMPT) - 1, 1)
        shown = self._line[-room:]
        while cell_len(shown) > room:
            shown = shown[1:]
        self.console.file.write(_ERASE_AFTER_PROMPT + shown)
        self.console.file.flush()


@contextmanager
def _line_editor(device: str) -> Iterator[LineEditor]:
    with open(device, "w", encoding="utf-8") as screen:
        before, attributes = termios.tcgetattr(screen), termios.tcgetattr(screen)
        attributes[_LOCAL_FLAGS] &= ~(termios.ICANON | termios.ECHO)
        attributes[_CONTROL_CHARACTERS][termios.VMIN] = 1
        console = Console(file=screen, width=os.get_terminal_size(screen.fileno()).columns or None)
        keyboard = os.open(device, os.O_RDONLY | os.O_NONBLOCK)
        try:
            termios.tcsetattr(screen, termios.TCSANOW, attributes)
            screen.write(_BRACKETED_PASTE_ON)
            yield LineEditor(keyboard, console)
        finally:
            os.close(keyboard)
            with suppress(termios.error):  # The terminal has closed.
                termios.tcsetattr(screen, termios.TCSANOW, before)
                screen.write(_BRACKETED_PASTE_OFF)
