import asyncio
import os

import pytest
from support.tools import make_files

from toh_cli.core.events import ApprovalResponse
from toh_cli.core.messages import FileChange


async def test_a_new_file_gets_its_folders_and_can_be_written_again(tools, workspace):
    result = await tools("write", path="a/b.txt", content="one\n")
    assert result.change == FileChange("a/b.txt", 1, 0, "@@ -0,0 +1,1 @@\n+one\n")
    assert list(result.seen) == [str(workspace / "a/b.txt")]
    await tools("write", path="a/b.txt", content="two\n")
    assert (workspace / "a/b.txt").read_text() == "two\n"


async def test_only_a_file_that_the_model_knows_whole_is_replaced(tools, workspace):
    async def replaces():
        return (await tools("write", path="f", content="new")).status == "ok"

    (workspace / "f").write_text("a\nb\nc\n")
    assert not await replaces()
    await tools("edit", path="f", old_text="a", new_text="A")
    assert not await replaces()
    await tools("read", path="f", offset=2)
    assert not await replaces()
    await tools("read", path="f")
    (workspace / "f").write_text("A\nb\nC\n")
    assert not await replaces()
    await tools("read", path="f", offset=2)
    await tools("read", path="f", limit=1)
    await tools("edit", path="f", old_text="b", new_text="B")
    assert await replaces()


@pytest.mark.parametrize("content", [b"x" * 5000, b"caf\xe9", b"key = sk-in-the-file-123"], ids=range(3))
async def test_a_file_that_could_not_be_shown_as_it_is_is_not_replaced(tools, workspace, content):
    tools.redactor.add("sk-in-the-file-123")
    (workspace / "f").write_bytes(content)
    await tools("read", path="f")
    assert (await tools("write", path="f", content="new")).status == "error"
    assert (workspace / "f").read_bytes() == content


async def test_what_was_seen_carries_over_to_a_resumed_session(open_tools, workspace):
    (workspace / "f").write_bytes(b"\xef\xbb\xbfa\r\n")
    resumed = open_tools()
    resumed.session.append(await open_tools()("read", path="f"))
    await resumed("write", path="f", content="b\nc\n")
    assert (workspace / "f").read_bytes() == b"\xef\xbb\xbfb\r\nc\r\n"


@pytest.mark.parametrize("before", ["old\n", None])
async def test_a_file_that_changes_while_the_user_is_asked_is_kept(open_tools, workspace, before):
    def answer(_):
        (workspace / "f").write_text("mine\n")
        return ApprovalResponse(allow=True)

    tools = open_tools("ask", answer=answer)
    if before:
        (workspace / "f").write_text(before)
        await tools("read", path="f")
    assert "changed meanwhile" in (await tools("write", path="f", content="new\n")).output
    assert "+new" in tools.asked[0].change.diff
    assert (workspace / "f").read_text() == "mine\n"


async def test_a_folder_that_becomes_a_link_while_the_user_is_asked_is_not_followed(open_tools, tmp_path):
    def answer(_):
        os.symlink(tmp_path / "user", "docs")
        return ApprovalResponse(allow=True)

    assert (await open_tools("ask", answer=answer)("write", path="docs/a", content="x")).status == "error"
    assert not os.listdir(tmp_path / "user")


async def test_edits_side_by_side_lose_nothing_that_they_report(tools, workspace):
    (workspace / "f").write_text("abcdefgh")
    results = await asyncio.gather(
        *(tools("edit", path="f", old_text=c, new_text=c.upper()) for c in "abcdefgh")
    )
    assert [c.isupper() for c in (workspace / "f").read_text()] == [r.status == "ok" for r in results]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
async def test_the_owner_is_kept(tools, workspace):
    (workspace / "f").write_text("a")
    try:
        os.chown(workspace / "f", 1234, 1234)
    except OSError:
        pytest.skip("this root has no other users")
    await tools("edit", path="f", old_text="a", new_text="b")
    assert ((workspace / "f").read_text(), (workspace / "f").stat().st_uid) == ("b", 1234)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
async def test_a_colleagues_file_keeps_its_group_though_not_its_owner(tools, workspace, monkeypatch):
    def as_a_member(path, user, group, chown=os.chown):
        if user != -1:
            raise PermissionError
        chown(path, user, group)

    (workspace / "f").write_text("a")
    os.chown(workspace / "f", 1234, 1234)
    monkeypatch.setattr(os, "chown", as_a_member)
    await tools("edit", path="f", old_text="a", new_text="b")
    assert ((workspace / "f").read_text(), (workspace / "f").stat().st_gid) == ("b", 1234)


@pytest.mark.parametrize(
    ("command", "is_read"),
    [
        ("cat src/a.txt", True),
        ("cd src && echo --- && cat -n *.txt", True),
        ("nl src/a.txt | head -50", True),
        ("cat > src/a.txt <<'EOF'\nown\nEOF", True),
        ("printf x > b; cat b src/a.txt", True),
        ("cat src/a.txt | head -1", False),
        ("cat src/a.txt > /dev/null", False),
        ("cat src/a.txt; seq 2 >> src/a.txt", False),
    ],
)
async def test_a_file_that_a_command_showed_whole_counts_as_read(tools, workspace, command, is_read):
    make_files(workspace, {"src/a.txt": "\ufeffone\r\n\r\ntwo\r\n"})
    await tools("bash", command=command)
    assert (await tools("write", path="src/a.txt", content="new")).status == ("ok" if is_read else "error")
