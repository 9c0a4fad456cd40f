import io
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from PIL import Image as Pillow
from support.scenes import CHANGE, CUT, HOSTILE, assistant, call, ran, user
from support.waiting import until
from textual import events as keys
from textual.app import App
from textual.geometry import Region

from toh_cli.core.events import ReasoningDelta, Retrying, StepStarted, TextDelta, TurnResult
from toh_cli.core.messages import USER_CALL_PREFIX, Reasoning, ToolCall, ToolResult, UserMessage
from toh_cli.images.store import store_image
from toh_cli.render.calls import ToolCallBlock
from toh_cli.render.feed import blocks_of
from toh_cli.render.notices import is_foldable
from toh_cli.tui.document import Document
from toh_cli.tui.transcript import Transcript

SENTENCE = "The quick brown fox jumps over the lazy dog and 缓存 runs far away."


class Host(App):
    def compose(self):
        self.view = Transcript(Document())
        yield self.view

    def strips(self):
        return self.view.render_lines(Region(0, 0, *self.view.size))

    def lines(self):
        return [strip.text.rstrip() for strip in self.strips()]

    def highlighted(self):
        return [span.text for strip in self.strips() for span in strip if span.style.reverse]

    def show(self, *happened):
        for event in happened:
            self.view.show(event)
        self.view.flush()

    async def drag(self, start, end):
        await self.pilot.mouse_down(self.view, start)
        await self.pilot.hover(self.view, end)
        await self.pilot.mouse_up(self.view, end)
        return self.screen.get_selected_text()


@asynccontextmanager
async def opened(messages=(), size=(40, 10)):
    host = Host()
    async with host.run_test(size=size) as host.pilot:
        host.view.load(Document(blocks_of(messages)))
        yield host


def conversation(turns):
    return [m for n in range(turns) for m in (user(f"ask {n}"), assistant(f"{SENTENCE}\n\n- end {n}"))]


def items(numbers):
    return [TextDelta(f"- item {number}\n") for number in numbers]


def test_importing_the_widget_loads_no_parser():
    probe = "import sys, toh_cli.tui.transcript; print({'markdown_it', 'pygments', 'PIL'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"


async def test_deltas_reach_the_screen_by_themselves_and_then_nothing_runs():
    async with opened() as host:
        host.view.show(TextDelta(HOSTILE))
        await until(lambda: "[/tmp]" in host.export_screenshot())
        assert "\x1b" not in "".join(host.lines())
        assert host.view._throttle._timer is None


async def test_rows_that_are_laid_out_for_a_part_of_the_screen_are_then_all_painted(monkeypatch):
    async with opened([user("go")]) as host:
        await host.pilot.pause()
        for event in (TextDelta("The answer."), TurnResult()):
            host.view.show(event)
        host.view._painter, refreshed = None, []
        monkeypatch.setattr(host.view, "refresh", lambda *regions, **_: refreshed.append(regions))
        host.view.render_lines(Region(0, 9, 40, 1))
        await until(lambda: () in refreshed)


async def test_it_follows_new_text_only_while_at_the_bottom():
    async with opened() as host:
        host.show(*items(range(30)))
        assert host.lines()[-1] == "  • item 29"
        host.view.post_message(keys.MouseScrollUp(host.view, 5, 5, 0, 0, 0, False, False, False))
        await host.pilot.pause()
        host.show(*items(range(30, 40)))
        assert (host.lines()[-1], host.view.following) == ("  • item 26", False)
        host.view.scroll_pages(2)
        host.show(*items([40]))
        assert (host.lines()[-1], host.view.following) == ("  • item 40", True)
        host.view.scroll_to_start()
        assert host.lines()[1] == "  • item 0"
        host.view.add_user(user("next"))
        assert host.view.following


async def test_a_long_conversation_lays_out_only_what_is_seen_and_keeps_its_place():
    async with opened(conversation(1000)) as host:
        document = host.view._document
        assert host.lines()[-1] == "  • end 999"
        assert len(document._layouts) < 10
        host.view.scroll_pages(-1)
        await host.pilot.pause()
        host.view.scroll_to(y=host.view.max_scroll_y // 2, animate=False)  # As the scrollbar does.
        asked = next(line for line in host.lines() if line.startswith("›"))
        assert 490 < int(asked.split()[-1]) < 510
        host.view.scroll_rows(host.lines().index(asked))
        await host.pilot.resize_terminal(90, 10)
        assert host.lines()[0] == asked
        assert f"  {SENTENCE}" in host.lines()
        host.view.scroll_rows(-2000)
        assert len(document._layouts) <= 100


async def test_scrolling_up_and_down_passes_the_same_rows():
    async with opened(conversation(6)) as host:
        seen = []
        while "› ask 0" not in host.lines():
            seen.append(host.lines())
            host.view.scroll_rows(-1)
        for lines in reversed(seen):
            host.view.scroll_rows(1)
            assert host.lines() == lines
        assert len(seen) > 30


async def test_a_retry_removes_text_even_while_it_is_being_read():
    async with opened([user("go")]) as host:
        host.show(StepStarted(1), *items(range(40)))
        host.view.scroll_rows(-10)
        host.show(Retrying(1, 0, CUT.failure), TextDelta("Right"))
        assert list(filter(None, host.lines())) == ["› go", "↻ Retry 1 · The reply ended early.", "  Right"]


async def test_a_click_expands_one_block_and_the_key_all():
    async with opened() as host:
        host.show(
            ReasoningDelta("secret plan"), *ran(call("read", path="a"), "1|content", details={"lines": 1})
        )
        await host.pilot.click(host.view, (4, 1))
        assert ("  secret plan" in host.lines(), "  │ 1|content" in host.lines()) == (True, False)
        host.view.toggle_expanded()
        assert ("  secret plan" in host.lines(), "  │ 1|content" in host.lines()) == (True, True)
        host.view.toggle_expanded()
        assert list(filter(None, host.lines())) == ["▸ Thought for 1s", "✓ read a · 1 line"]


async def test_a_selection_is_copied_without_wrapping_and_with_its_tabs():
    async with opened([assistant(f"{SENTENCE}\n\n1. step\n\n```make\nall:\n\tcc a.c\n```")]) as host:
        assert await host.drag((6, 1), (30, 7)) == f"{SENTENCE[4:]}\n\n1. step\n\nall:\n\tcc a.c"
        assert await host.drag((20, 2), (15, 2)) == "缓存 r"
        assert host.highlighted() == ["缓存 r"]
        host.show(*items(range(30)))
        assert host.screen.get_selected_text() == "缓存 r"
        await host.pilot.resize_terminal(30, 10)
        assert not host.screen.get_selected_text()
        await host.pilot.double_click(host.view, (5, 5))
        assert not host.screen.get_selected_text()


async def test_a_diff_is_copied_without_its_numbers():
    async with opened() as host:
        host.show(*ran(call("edit", path="calc.py"), change=CHANGE))
        assert await host.drag((0, 2), (35, 3)) == "def add(a, b):\n    return a - b"


async def test_find_goes_through_every_match_also_wrapped_or_folded():
    messages = [assistant(Reasoning("a **needle** here"), "x " * 15 + "Needle here"), *conversation(50)]
    async with opened([*messages, assistant("needle here")]) as host:
        assert not host.view.find("absent")
        assert host.view.find("e") == 100
        assert host.view.find("needle here") == 3
        assert (host.highlighted(), host.view.following) == (["needle here"], True)
        assert host.view.find_next()
        assert host.highlighted() == ["Needle", "here"]
        assert host.view.find_next()
        assert "  a needle here" in host.lines()
        assert host.view.find_next()
        assert host.lines()[-1] == "  needle here"
        host.view.scroll_to_start()
        assert host.lines()[1] == "▸ Thought"
        assert host.view.find_next(backwards=False)
        assert "  a needle here" in host.lines()
        host.view.find("")
        assert not host.highlighted()


async def test_bands_follow_the_theme_and_are_absent_in_the_terminals_own_colours():
    async with opened([user("hi")]) as host:
        shades = {}
        for theme in ("textual-dark", "textual-light", "ansi-dark"):
            host.theme = theme
            await host.pilot.pause()
            gap, prompt = (next(iter(strip)).style.bgcolor for strip in host.strips()[:2])
            shades[theme] = None if prompt == gap else prompt.triplet.red > gap.triplet.red
        assert shades == {"textual-dark": True, "textual-light": False, "ansi-dark": None}


async def test_notes_pictures_and_clearing():
    file = io.BytesIO()
    Pillow.new("RGB", (4, 2), "red").save(file, "PNG")
    async with opened([UserMessage((await store_image(file.getvalue(), "a.png"),))]) as host:
        host.view.add_note(HOSTILE)
        await host.workers.wait_for_complete()
        assert host.lines()[1:3] == ["  ▣ a.png · 4×2", "  ▀▀▀▀"]
        assert host.lines()[4].startswith("  [/tmp] x[b")
        assert "\x1b" not in "".join(host.lines())
        host.show(TextDelta("pending"))
        host.view.load(Document())
        host.show(TurnResult(seconds=2))
        assert list(filter(None, host.lines())) == ["─ 2s"]


def busy_turn():
    return [
        ReasoningDelta("Look first."),
        *ran(call("read", "c1", path="a.py"), "a needle"),
        *ran(call("read", "c2", path="gone.py"), "No such file.", status="error"),
        *ran(call("read", "c3", path=".env"), "Denied.", status="denied"),
        *ran(call("grep", "c4", pattern="x"), "a.py:1"),
        *ran(call("edit", "c5", path="a.py"), change=CHANGE),
        TextDelta("Done."),
    ]


def headlines(host):
    return [" ".join(line.split()[:3]) for line in host.lines() if line[:1] in set("▸▾✓✗⊘")]


async def test_a_finished_turn_folds_its_reasoning_and_reads_and_they_open_again_in_place():
    async with opened(size=(60, 40)) as host:
        host.show(*busy_turn())
        before = headlines(host)
        host.show(TurnResult())
        assert host.lines()[1] == "▸ Thought for 1s · read 1 file · 1 search"
        folded = ["▸ Thought for", "✗ read gone.py", "⊘ read .env", "✓ edit a.py"]
        assert headlines(host) == folded
        await host.pilot.click(host.view, (5, 1))
        assert headlines(host)[1:] == before
        await host.pilot.click(host.view, (5, 1))
        assert host.view.find("needle") == 1
        assert host.highlighted() == ["needle"]
        host.view.find("Done")
        assert headlines(host) == folded
        host.view.toggle_expanded()
        assert {"  Look first.", "  │ a needle"} <= {*host.lines()}


async def test_a_turn_does_not_fold_under_the_eyes_of_a_user_who_has_scrolled_up():
    async with opened(size=(60, 6)) as host:
        host.show(*busy_turn())
        host.view.scroll_to_start()
        host.show(TurnResult())
        assert "✓ read a.py" in host.lines()


async def test_stored_turns_fold_one_by_one():
    read, result = call("read", path="a.py"), ToolResult("c1", "read", "text")
    turn = [user("ask"), assistant(Reasoning("Hm."), read), result, assistant("Done.")]
    async with opened(turn * 2, size=(60, 20)) as host:
        assert [*filter(None, host.lines())] == ["› ask", "▸ Thought · read 1 file", "  Done."] * 2


@pytest.mark.parametrize(
    ("command", "folds"),
    [
        ("cd src && git status --short; rg -n todo | head -5 2>/dev/null", True),
        ("cat a > b", False),
        ("ls; rm a", False),
        ("sed -i s/a/b/ c", False),
        ("cat $(make)", False),
        ("echo done", False),
    ],
)
def test_a_command_folds_if_it_only_reads_and_is_the_models(command, folds):
    run, result = call("bash", command=command), ToolResult("c1", "bash", "text")
    assert is_foldable(ToolCallBlock(run, result)) == folds
    assert not is_foldable(ToolCallBlock(ToolCall(USER_CALL_PREFIX, "bash", run.arguments), result))
