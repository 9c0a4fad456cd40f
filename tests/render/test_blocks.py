import io

import msgspec
import pytest
from PIL import Image as Pillow
from rich.cells import cell_len
from support.scenes import CHANGE, HOSTILE, assistant, call, lines, user
from support.tools import Tools

from toh_cli.core.errors import TohError
from toh_cli.core.events import ApprovalRequest
from toh_cli.core.messages import (
    FileChange,
    Image,
    Note,
    Reasoning,
    Search,
    Source,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from toh_cli.core.text import printable, visible
from toh_cli.images.store import store_image
from toh_cli.render import formatting
from toh_cli.render.approval import ApprovalBlock, KeyList, choices_for
from toh_cli.render.calls import SearchBlock, ToolCallBlock
from toh_cli.render.diff import Diff
from toh_cli.render.feed import blocks_of
from toh_cli.render.formatting import describe_call
from toh_cli.render.notices import ErrorBlock, ImageBlock, NoticeBlock, PromptBlock, Thought, TurnSummary
from toh_cli.render.rows import text_of


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("tokens", 999, "999"),
        ("tokens", 12_340, "12.3k"),
        ("tokens", 99_990, "100k"),
        ("tokens", 999_999, "1M"),
        ("cost", 0, "$0.00"),
        ("cost", 0.00001, "<$0.0001"),
        ("cost", 0.00214, "$0.0021"),
        ("cost", 12.5, "$12.50"),
        ("seconds", 0.42, "0.4s"),
        ("seconds", 59.7, "1m 00s"),
        ("seconds", 3725, "1h 02m"),
        ("share", 0.999, "99%"),
        ("share", 0.29, "29%"),
        ("bytes", 999_999, "1.0 MB"),
    ],
)
def test_numbers_are_short_and_never_misleading(name, value, text):
    assert getattr(formatting, f"format_{name}")(value) == text


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("read", '{"path": "src/a.py", "limit": 5}', "read src/a.py"),
        ("grep", '{"pattern": "x", "path": ".", "glob": "*.py"}', "grep x in *.py"),
        ("bash", '{"command": "echo \\"a\\"\\nl', 'bash echo "a"↵l'),
        ("bash", '{"command": "echo \\u00', "bash echo "),
        ("read", '{"path": 7}', "read 7"),
        ("read", "[", "read"),
        ("mcp__db__query", '{"sql": "select", "n": [1]}', "mcp__db__query sql=select n=[1]"),
    ],
)
def test_a_call_is_described_from_whole_partial_or_broken_arguments(name, arguments, text):
    assert describe_call(ToolCall("c1", name, arguments)) == text


def test_a_diff_is_numbered_and_stresses_what_changed():
    change = FileChange("a", 2, 1, CHANGE.diff + "@@ -99,0 +100 @@\n+last\n\\ No newline at end of file\n")
    assert lines([Diff(change)]) == [
        "     9   def add(a, b):",
        "    10 -     return a - b",
        "    10 +     return a + b",
        "    11",
        "     ⋮",
        "   100 + last",
        "     \\ No newline at end of file",
    ]
    assert [span.text for row in Diff(change).rows(60) for span in row.body if span.style.bold] == ["-", "+"]


async def test_the_real_tools_results_are_summed_up(workspace):
    async def shown(name, **arguments):
        made = call(name, **arguments)
        result = await tools(name, **arguments)
        return lines([ToolCallBlock(made, msgspec.structs.replace(result, seconds=0))])

    tools = Tools(workspace)
    written = await shown("write", path="a.txt", content="x\n" * 30)
    assert (written[0], written[-1]) == ("✓ write a.txt · +30 -0", "  │ … 14 more lines")
    assert await shown("read", path="a.txt", limit=7) == ["✓ read a.txt · 7 lines"]
    assert await shown("grep", pattern="x") == ["✓ grep x · 30 hits"]
    assert await shown("grep", pattern="y") == ["✓ grep y · 0 hits"]
    assert await shown("find", pattern="*.txt") == ["✓ find *.txt · 1 file"]
    assert await shown("find", pattern="*.py") == ["✓ find *.py · 0 files"]
    assert await shown("bash", command="true") == ["✓ bash true"]
    assert await shown("bash", command="seq 7; exit 3") == [
        "✗ bash seq 7; exit 3 · exit 3",
        "  │ … 2 earlier lines",
        *(f"  │ {number}" for number in range(3, 8)),
    ]


def test_a_long_command_goes_under_its_status_and_is_whole_once_expanded():
    view = ToolCallBlock(call("bash", command="x" * 500), ToolResult("c1", "bash", "", "error", exit_code=1))
    title, first, *_, last = lines([view], 30)
    assert (title, first, last) == ("✗ bash · exit 1", "  $ " + "x" * 26, "    … 500 characters in all")
    assert "".join(lines([view], 30, expanded=True)).count("x") == 501


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("echo 'a   b'", ["echo 'a   b'"]),
        ("cut -d'\t' x\u200by \x1b[2J\r", [r"cut -d'\t' x\u200by \x1b[2J\r"]),
        ("if a; then\n   b  c\nfi", ["$ if a; then", "       b  c", "    fi"]),
    ],
)
def test_a_command_is_shown_exactly_in_the_transcript_and_in_approvals(command, shown):
    ran = ToolCallBlock(call("bash", command=command), ToolResult("c1", "bash", ""))
    for block in (ran, ApprovalBlock(ApprovalRequest("c1", "bash", "command", command))):
        rows = lines([block], 60)[-len(shown) :]
        assert all(map(str.endswith, rows, shown)), rows


def test_the_closing_line_breaks_between_its_facts():
    closing = TurnSummary((CHANGE, FileChange("b", 4)), Usage(700, 11_600, 0, 410), 0.0021, 8.4)
    assert lines([closing], 80) == ["─ 2 files +5 -1 · 12.3k in (94% cached) · 410 out · $0.0021 · 8.4s"]
    assert lines([closing], 44, expanded=True)[1:] == [
        "  410 out · $0.0021 · 8.4s",
        "  calc.py +1 -1",
        "  b +4 -0",
    ]


def test_a_question_shows_every_character_of_a_command():
    command = "ls\r\x1b[2Krm\u200b -rf\u202e\u00a0x\n" + "y" * 40
    assert lines(
        [ApprovalBlock(ApprovalRequest("c1", "bash", "command", command, why="no sandbox"))], 44
    ) == [
        "? Run this command? · 2 lines · no sandbox",
        r"  $ ls\r\x1b[2Krm\u200b -rf\u202e\xa0x",
        "    " + "y" * 40,
    ]
    assert visible("缓存 é\u3164") == r"缓存 é\u3164"


def test_a_question_shows_the_whole_diff_and_its_hidden_characters():
    change = FileChange("a", 99, 0, "@@ -0,0 +1,99 @@\n" + "+x\u202e\n" * 99)
    shown = lines([ApprovalBlock(ApprovalRequest("c1", "write", "edit", "/real/a", change=change))])
    assert (shown[0], shown[-1], len(shown)) == ("? Write a?  +99 -0", r"   99 + x\u202e", 100)


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("width", [24, 60])
def test_outside_text_is_literal_printable_and_within_the_width_in_every_block(width, expanded):
    text = f"{HOSTILE}\t缓存\n{HOSTILE * 9}"
    change = FileChange(text, 1, 0, f"@@ -1 +1 @@\n+{text}")
    made, sources = call("bash", command=text), (Source(text, text), Source("http://[", text))
    approval = ApprovalRequest("c1", text, "mcp", text, text, text)
    for block in [
        ToolCallBlock(made, output=text, steps=(text,)),
        ToolCallBlock(call(text, key=text), ToolResult("c1", text, text, "error")),
        ToolCallBlock(made, ToolResult("c1", "edit", "", change=change)),
        SearchBlock(Search((text,), sources)),
        TurnSummary((change,), Usage(1), None, 1),
        ErrorBlock(TohError("HTTP", text, text, status=400, request_id=text), "Ctrl+R"),
        ImageBlock(Image("id", "image/png", 1, 1, 1, text)),
        ApprovalBlock(approval),
        ApprovalBlock(ApprovalRequest("c1", "edit", "edit", text, change=change)),
        KeyList([("y", text, text)]),
        PromptBlock(text),
        NoticeBlock(text),
    ]:
        shown = lines([block], width, expanded)
        assert "[/tmp]" in "".join(shown), block
        assert all(line == printable(line) and not set(line) & set("\n\t") for line in shown), block
        assert max(map(cell_len, shown)) <= width, block


def test_a_huge_prompt_and_a_thought_are_folded():
    blocks = [PromptBlock("line\n" * 100), Thought("**Plan** first", 3.6)]
    assert lines(blocks)[-3:] == ["  … 499 characters in all", "", "▸ Thought for 4s"]
    assert lines(blocks, expanded=True)[99:] == ["  line", "", "▾ Thought for 4s", "", "  Plan first"]


async def test_a_preview_has_two_pixels_in_each_cell():
    pixels, file = Pillow.new("RGB", (3, 2), "blue"), io.BytesIO()
    pixels.paste("red", (0, 0, 3, 1))
    pixels.save(file, "PNG")
    picture = await ImageBlock(await store_image(file.getvalue(), "a.png")).with_preview()
    assert lines([picture]) == ["  ▣ a.png · 3×2", "  ▀▀▀"]
    assert str(picture.rows(60)[-1].spans[-1].style) == "#ff0000 on #0000ff"


def test_stored_messages_pair_each_call_with_its_own_result():
    messages = [
        UserMessage((Text("go"), Note("for the model"), Note("text", "a.txt"))),
        assistant(Reasoning("hm", seconds=2), "It is **bo", "ld**.", call("read", path="a"), call("x", "c2")),
        ToolResult("c1", "read", "1|a", details={"lines": 1}),
        user("again"),
        assistant(call("read", path="b")),
        ToolResult("c1", "read", "No such file.", "error"),
        assistant("Par", stop="aborted"),
    ]
    assert list(filter(None, lines(blocks_of(messages)))) == [
        "› go",
        "  + a.txt",
        "▸ Thought for 2s",
        "  It is bold.",
        "✓ read a · 1 line",
        "⊘ x · interrupted",
        "› again",
        "✗ read b",
        "  │ No such file.",
        "  Par",
        "⊘ Interrupted",
    ]


def test_a_diff_is_coloured_as_code_on_a_band_and_by_its_sign_without_one():
    [row] = Diff(FileChange("a.py", diff="@@ -0,0 +1 @@\n+return 1\n")).draw(40, False)
    assert row.body[0].style.color.name == "magenta"
    assert {span.style.color.name for span in row.spans[1:]} == {"green"}


def test_a_wrapped_command_breaks_before_a_space_that_stays_in_view():
    rows = ApprovalBlock(ApprovalRequest("c1", "bash", "command", "rm -r build/cache /tmp/x")).draw(24, False)
    assert [text_of(row.spans) for row in rows][1:] == ["  $ rm -r build/cache", "  ↪  /tmp/x"]


@pytest.mark.parametrize(
    ("rule", "keys", "shown"),
    [
        ("", "y n", "Yes, once"),
        ("bash:make *", "y s a e n", "always allow bash:make *"),
        (f"bash:make {'x' * 200}", "y s a e n", "always allow this exact command"),
        (f"bash:make {'x' * 200} *", "y s e n", "write a rule"),
    ],
)
def test_always_is_offered_only_with_a_rule_that_is_in_view(rule, keys, shown):
    choices = choices_for(ApprovalRequest("c1", "bash", "command", f"make {'x' * 200}", rule))
    assert [choice.key for choice in choices] == keys.split()
    assert any(shown in choice.label for choice in choices)
