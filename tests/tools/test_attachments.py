import os
from pathlib import Path

import pytest
from support.agent import new_agent, turn
from support.chat import says
from support.pictures import swatch
from support.program import KEY

from toh_cli.core.errors import TohError
from toh_cli.core.events import Notice
from toh_cli.tools.attachments import MAX_TEXT_BYTES, attach_bytes, attach_file, attach_files


async def attach(name, data):
    Path(name).write_bytes(data)
    return await attach_file(Path(name), name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["café\n世界", "café\r\n世界\r\n"])
async def test_text_reads_the_same_however_it_was_saved(text, encoding):
    note = await attach("a.txt", text.encode(encoding))
    assert (note.text, note.label) == (
        '<attachment name="a.txt">\ncafé\n世界\n</attachment>',
        "a.txt (2 lines)",
    )


async def test_utf16_is_refused_with_the_remedy():
    with pytest.raises(TohError, match="not UTF-8"):
        await attach_bytes("hello".encode("utf-16"), "stdin")


async def test_bytes_that_are_not_utf8_are_replaced_and_counted():
    note = await attach_bytes(b"+ un caf\xe9 au lait", "stdin")
    assert "caf\ufffd au lait" in note.text
    assert "1 character not UTF-8" in note.label


async def test_a_key_in_an_attachment_is_masked(server, workspace):
    (workspace / "a.txt").write_text(f"KEY={KEY}")
    server.play(says("ok"))
    await turn("see @a.txt")
    assert b"KEY=[redacted]" in server.posts[0].body


async def test_a_file_that_is_attached_and_mentioned_is_sent_once(workspace):
    (workspace / "a.txt").write_text("ALPHA")
    [part] = await attach_files("see @./a.txt and @a.txt", workspace, ["a.txt", workspace / "a.txt"])
    assert "ALPHA" in part.text


async def test_an_image_is_known_by_its_content():
    assert (await attach("screenshot", swatch())).media_type == "image/png"
    assert (await attach("wrong.jpg", swatch())).media_type == "image/png"


async def test_a_pdf_is_a_short_reference_whatever_its_size(workspace):
    note = await attach("paper.pdf", b"%PDF-1.7\n" + bytes(21 << 20))
    assert (str(workspace / "paper.pdf") in note.text, len(note.text) < 500) == (True, True)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("page.png", b"<html>", "not a PNG"),
        ("a.out", b"\x7fELF\0\0", "binary"),
        ("gbk.txt", "你好，世界".encode("gbk"), "not UTF-8"),
        ("huge.log", b"x" * (MAX_TEXT_BYTES + 1), "larger than 8 MiB"),
    ],
    ids=["misnamed", "binary", "gbk", "huge"],
)
async def test_unusable_content_is_refused_by_name(name, data, cause):
    with pytest.raises(TohError, match=f"{name} .*{cause}") as refusal:
        await attach(name, data)
    assert refusal.value.kind.exit_status == 2


@pytest.mark.parametrize("name", ["missing", ".", "pipe", "/dev/zero"])
async def test_what_is_no_file_is_refused_without_waiting(name):
    os.mkfifo("pipe")
    with pytest.raises(TohError, match=f"Cannot attach {name}") as refusal:
        await attach_file(Path(name), name)
    assert refusal.value.kind.exit_status == 2


@pytest.mark.parametrize(
    ("prompt", "names"),
    [
        ("compare @a.py and (@src/b.py), then @a.py.", ["a.py", "src/b.py"]),
        ("read @a.py @./a.py", ["a.py"]),
        ('see @"my notes.txt"', ["my notes.txt"]),
        (r"see @my\ notes.txt", ["my notes.txt"]),
        ("看看@a.py，谢谢", ["a.py"]),
        ("mail me@a.py about @decorator, `@a.py`, @ and @" + "x" * 5000, []),
    ],
    ids=["punctuation", "twice", "quoted", "escaped", "chinese", "no files"],
)
async def test_a_mention_attaches_a_file_and_any_other_word_stays_text(workspace, prompt, names):
    (workspace / "src").mkdir()
    for name in ("a.py", "src/b.py", "my notes.txt"):
        (workspace / name).write_text("content")
    assert [part.label for part in await attach_files(prompt, workspace)] == [f"{n} (1 line)" for n in names]


@pytest.mark.parametrize("name", [".env", "innocent.txt"])
async def test_a_mention_never_sends_a_secret_file(workspace, name):
    (workspace / ".env").write_text("TOKEN=hunter2")
    (workspace / "innocent.txt").symlink_to(".env")
    [note] = await attach_files(f"add @{name} to .gitignore", workspace)
    assert ("hunter2" in note.text, "not attached" in note.label) == (False, True)


@pytest.mark.parametrize(
    ("mention", "lines"),
    [
        *((f"@a.txt{lines}", "2\n3") for lines in (":2-3", ":2-3,", "#L2-L3", "#L2-3", ":2-99")),
        ('@"a.txt":2-3', "2\n3"),
        ("@a.txt:2", "2"),
        ("@a.txt:1:7", "1"),
    ],
)
async def test_a_mention_can_name_lines(workspace, mention, lines):
    (workspace / "a.txt").write_bytes(b"\xef\xbb\xbf1\r\n2\r\n3\r\n")
    [note] = await attach_files(f"see {mention} now", workspace)
    assert note.text.endswith(f">\n{lines}\n</attachment>")


async def test_blank_lines_at_the_end_of_a_range_are_counted(workspace):
    (workspace / "a.txt").write_text("1\n2\n\n\n5\n")
    assert [part.label for part in await attach_files("@a.txt:2-4", workspace)] == ["a.txt:2-4 (3 lines)"]


async def test_lines_can_come_from_a_file_that_is_too_large_to_attach(workspace):
    (workspace / "big.log").write_bytes(b"first\n" + b"x" * MAX_TEXT_BYTES + b"\nlast\n")
    first, last = await attach_files("@big.log:1 @big.log:3", workspace)
    assert ("\nfirst\n" in first.text, "\nlast\n" in last.text) == (True, True)


async def test_folders_and_lines_keep_to_secret_files_and_deny_rules(workspace):
    for name in ("src/a.py", "src/.env", "src/private.txt", "src/sub/b.py", "vault/c.txt"):
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text("hunter2")
    (workspace / "link").symlink_to("vault")
    prompt = "@src/ @src/.env:1-2 @src/private.txt:1 @link/ @link/c.txt:1"
    folder, *others = await attach_files(prompt, workspace, deny=["read:src/private.txt", "read:vault"])
    assert folder.text == '<folder name="src/">\n.env\na.py\nsub/\n</folder>'
    assert [("hunter2" in each.text, "not attached" in each.label) for each in others] == [(False, True)] * 4


@pytest.mark.parametrize("name", ["b.py", "src/b", "lib/", "./b", "b.py:1-2", "a.py:5-9", "a.py:2-1"])
async def test_a_mention_that_attaches_nothing_says_so(workspace, name):
    (workspace / "src").mkdir()
    (workspace / "a.py").write_text("1\n2\n")
    [note] = await attach_files(f"see @{name}.", workspace)
    assert (note.label.partition(" (")[0], note.label.endswith("not attached)")) == (name, True)


async def test_what_only_looks_like_a_mention_is_no_failed_one(workspace):
    words = (
        'a@b.py josé@example.com @pytest.mark.skip @app.route("/a.html") @Override @types/node @org/team '
        "@/components/Button @docs:file://a.md @@ -1 @/ @... @12:30 `@b.py`\n```\n@b.py\n```"
    )
    assert await attach_files(words, workspace) == []


async def test_a_program_hears_of_a_mention_that_attaches_nothing(server):
    server.play(says("ok"))
    async with new_agent() as agent:
        notices = [event.message async for event in agent.stream("see @b.py") if isinstance(event, Notice)]
    assert "b.py (not found, not attached)" in notices


@pytest.mark.parametrize("name", ["Makefil", "readme", ".gitignroe"])
async def test_a_slip_for_a_name_without_an_ending_is_a_failed_mention(workspace, name):
    for existing in ("Makefile", "README.md", ".gitignore"):
        (workspace / existing).touch()
    [note] = await attach_files(f"ask @alice about @{name}", workspace)
    assert note.label == f"{name} (not found, not attached)"
