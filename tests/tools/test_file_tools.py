"""Several edits, the other vendors' edit tools, syntax warnings, listings, and names that nearly match."""

import asyncio
import json
import os
import threading

import pytest
from support.tools import TOOL_KEY, make_files

from toh_cli.core.events import ApprovalResponse
from toh_cli.tools import changes
from toh_cli.tools.attachments import find_mentions


def patch(body):
    return f"*** Begin Patch\n{body}\n*** End Patch\n"


async def test_several_edits_are_made_in_order_or_not_at_all(tools, workspace):
    make_files(workspace, {"a": "one two two"})
    edits = [{"old_text": "one", "new_text": "x"}, {"old_text": "two", "new_text": "2"}]
    assert "Edit 2 of 2 failed" in (await tools("edit", path="a", edits=edits)).output
    assert (workspace / "a").read_text() == "one two two"
    edits[1]["replace_all"] = True
    await tools("edit", path="a", edits=[*edits, {"old_text": "x 2", "new_text": "1 2"}])
    assert (workspace / "a").read_text() == "1 2 2"


async def test_an_edit_without_new_text_deletes_nothing(tools, workspace):
    make_files(workspace, {"a": "one"})
    assert (await tools("edit", path="a", old_text="one")).status == "error"


@pytest.mark.parametrize(
    ("name", "text", "new", "warns"),
    [
        ("a.py", "x = 1\n", "(1", True),
        ("a.json", "[1]", "1,", True),
        ("a.toml", "x = 1\n", "", True),
        ("tsconfig.json", "[1] // c", "[1", True),
        ("tsconfig.json", "[1]", '"//", /* c */ 2,', False),
        ("a.py", "x = 1\n", r"'\d'", False),
        ("a.py", "{% x %} 1\n", "(1", False),
    ],
)
async def test_only_a_new_syntax_error_is_reported(tools, workspace, name, text, new, warns):
    make_files(workspace, {name: text})
    result = await tools("edit", path=name, old_text="1", new_text=new)
    assert (result.status, "does not parse" in result.output) == ("ok", warns)


async def test_a_folder_is_listed_in_pages_without_what_is_denied(open_tools, workspace):
    make_files(workspace, {"a/x": "", "b": "", "c": "", "private": ""})
    tools = open_tools("full", deny=["read:private"])
    assert (await tools("read", path=".")).output == "a/\nb\nc"
    assert (await tools("read", path=".", limit=1)).output == "a/\n[Lines 1-1 of 3. Continue with offset=2.]"
    assert "Did you mean" not in (await tools("read", path="privat")).output


@pytest.mark.parametrize("path", ["src/utlis.ts", "src/utils.js", "utils.ts", "srcs/utils.ts"])
async def test_a_missing_path_gets_near_names(tools, workspace, path):
    make_files(workspace, {"src/utils.ts": ""})
    assert "Did you mean src/utils.ts?" in (await tools("read", path=path)).output
    assert "src/utils.ts?" in (await tools("edit", path=path, old_text="a", new_text="b")).output


async def test_a_notebook_is_read_and_edited_as_cells(tools, workspace):
    outputs = [
        {"data": {"image/png": "AAAA", "text/plain": ["Figure\ud83d"]}, "metadata": {"y": float("nan")}}
    ]
    cell = {"cell_type": "code", "source": ['a = "x"\n', "plot(a)"], "outputs": outputs}
    make_files(workspace, {"n.ipynb": json.dumps({"cells": [cell]}, indent=1)})
    shown = (await tools("read", path="n.ipynb")).output
    assert 'a = "x"\nplot(a)\n[Output; image/png not shown]\nFigure' in shown
    assert (await tools("write", path="n.ipynb", content=shown)).status == "error"
    await tools("edit", path="n.ipynb", old_text='"x"\nplot', new_text='"y"\nb = 1\nshow')
    [cell] = json.loads((workspace / "n.ipynb").read_text())["cells"]
    assert cell["source"] == ['a = "y"\n', "b = 1\n", "show(a)"]


async def test_a_path_matches_across_unicode_spaces_and_normal_forms(tools, open_tools, workspace):
    real, typed = "cafe\u0301/9\u202fAM.txt", "caf\u00e9/9 AM.txt"
    make_files(workspace, {real: "one"})
    await tools("edit", path=typed, old_text="one", new_text="two")
    assert (await tools("read", path=typed)).output == "1|two"
    for text in (f'@"{typed}"', f"@{real}", f"@{real}\u00a0please"):
        assert [each.path.read_text() for each in find_mentions(text, workspace)] == ["two"]
    assert (await open_tools("full", deny=[f"read:{real}"])("read", path=typed)).status == "denied"


async def test_str_replace_editor_creates_inserts_replaces_and_views(tools, workspace):
    async def editor(command, **arguments):
        return (await tools("str_replace_editor", command=command, path="a", **arguments)).output

    await editor("create", file_text="b\nc")
    await editor("insert", insert_line=0, new_str="a")
    await editor("insert", insert_line=3, new_str="d!\n")
    await editor("str_replace", old_str="!")
    assert (workspace / "a").read_text() == "a\nb\nc\nd"
    assert (
        await editor("view", view_range=[2, 3])
        == "2|b\n3|c\n[Lines 2-3 of 4. Continue with view_range=[4, -1].]"
    )
    assert "past the end" in await editor("insert", insert_line=5, new_str="x")
    assert "needs file_text" in await editor("create")


@pytest.mark.parametrize(
    ("before", "hunks", "after"),
    [
        ("a\r\nb\r\n", " a\n-b\n+c\n+d", "a\r\nc\r\nd\r\n"),
        ("a\nb", "@@\n-b\n+c", "a\nc"),
        ("a\nb", "@@\n b\n+c", "a\nb\nc"),
        ("def f():\n x\ndef g():\n x\n", "@@ def g():\n- x\n+ y", "def f():\n x\ndef g():\n y\n"),
        ("x\nx\n", "@@\n-x\n+y\n*** End of File", "x\ny\n"),
        ("x\nx\n", "@@\n-x\n+1\n@@\n-x\n+2", "1\n2\n"),
        ("a\nb\nc\n", "@@ -3 +3 @@\n-c\n+3\n\n@@\n-a\n+1", "1\nb\n3\n"),
        ("if a:  \n\tb\n", "@@\n if a:\n-    b\n+    c", "if a:  \n\tc\n"),
        ("", "@@\n+a", "a\n"),
        ("a\nb", "@@\n a\n-b\n@@\n+c", "a\nc"),
        ("A\nf\nx\nB\nf\n", "@@ A\n@@ f\n-x\n+y\n@@ A\n@@ f\n+z", "A\nf\nz\ny\nB\nf\n"),
        ("f\nx\nx\ng\nx\n", "@@ f\n-x\n+1\n@@ f\n-x\n+2", "f\n1\n2\ng\nx\n"),
        (f"k {TOOL_KEY} 1\nb\n", "@@\n-k [redacted] 1\n+k [redacted] 2\n b", f"k {TOOL_KEY} 2\nb\n"),
    ],
)
async def test_a_hunk_is_placed_by_its_context(tools, workspace, before, hunks, after):
    make_files(workspace, {"a": before})
    result = await tools("apply_patch", input=patch(f"*** Update File: a\n{hunks}"))
    assert (workspace / "a").read_bytes().decode() == after, result.output


@pytest.mark.parametrize(
    ("hunks", "is_in_doubt"), [("-x\n+1", True), ("@@ f\n-x\n+1", False), ("-x\n+1\n@@\n-x\n+2", False)]
)
async def test_a_patch_names_another_place_that_a_hunk_may_have_meant(tools, workspace, hunks, is_in_doubt):
    make_files(workspace, {"a": "f\nx\ng\nx\n"})
    result = await tools("apply_patch", input=patch(f"*** Update File: a\n{hunks}"))
    assert (workspace / "a").read_text().startswith("f\n1\n")
    assert ("went to line 2, though it also matches at line 4" in result.output) is is_in_doubt


async def test_a_patch_names_lone_carriage_returns_as_the_cause(tools, workspace):
    make_files(workspace, {"a": b"x\ry\r"})
    assert "lone CR" in (await tools("apply_patch", input=patch("*** Update File: a\n-x\n+z"))).output


async def test_a_patch_adds_moves_and_deletes_with_a_masked_diff_for_each(tools, workspace):
    make_files(workspace, {"a": "x\n", "b": TOOL_KEY})
    (workspace / "a").chmod(0o755)
    body = "*** Update File: a\n*** Move to: d/a\n-x\n+y\n*** Delete File: b\n*** Add File: c\n+z"
    result = await tools("apply_patch", input=patch(body))
    assert [change.path for change in result.changes] == ["a", "d/a", "b", "c"]
    assert "QZ" not in result.diff
    assert sorted(path.name for path in workspace.iterdir()) == ["c", "d"]
    assert ((workspace / "d/a").read_text(), (workspace / "d/a").stat().st_mode & 0o777) == ("y\n", 0o755)


@pytest.mark.parametrize(
    "rest",
    [
        "*** Update File: b\n-missing\n+y",
        "*** Add File: b\n+unread",
        "*** Delete File: link",
        "*** Update File: a\n*** Move to: b",
        "*** Add File: refused\n+x",
        "*** Add File: new/deep/c\n+x\n*** Add File: c\n+x\n*** Add File: c/d\n+x",
        "*** Delete File: b\n*** Move to: c",
        "*** Delete File: b\n*** Update file: a\n-y\n+z",
    ],
)
async def test_a_patch_that_fails_anywhere_changes_nothing(open_tools, workspace, rest):
    make_files(workspace, {"a": "x\n", "b": "x\n"})
    (workspace / "link").symlink_to("b")
    tools = open_tools(
        "ask", answer=lambda asked: ApprovalResponse(allow=not asked.subject.endswith("refused"))
    )
    assert (await tools("apply_patch", input=patch(f"*** Update File: a\n-x\n+y\n{rest}"))).status != "ok"
    assert {path.name: path.read_text() for path in workspace.iterdir()} == dict.fromkeys(
        ("a", "b", "link"), "x\n"
    )


async def test_a_second_patch_that_was_cut_off_is_not_dropped(tools, workspace):
    result = await tools(
        "apply_patch", input=patch("*** Add File: a\n+x") + "*** Begin Patch\n*** Add File: b"
    )
    assert "incomplete" in result.output
    assert not (workspace / "a").exists()


async def test_a_hunk_out_of_order_does_not_land_in_another_function(tools, workspace):
    make_files(workspace, {"a": "f\nx\ng\ny\nh\nx\n"})
    result = await tools("apply_patch", input=patch("*** Update File: a\n@@ g\n-y\n+1\n@@ f\n-x\n+2"))
    assert "Put the hunks in order" in result.output


async def test_a_mask_does_not_replace_a_secret_that_the_file_has_twice(tools, workspace):
    make_files(workspace, {"a": (text := f'v = "{TOOL_KEY}"\nf("{TOOL_KEY}", 1)\n')})
    await tools("edit", path="a", old_text='f("[redacted]", 1)', new_text='g("[redacted]", 2)')
    assert (workspace / "a").read_text() == text


async def test_an_interrupt_while_a_patch_is_saved_takes_it_back(tools, workspace, monkeypatch):
    make_files(workspace, {"a": "x\n"})
    loop, write, cancelled = asyncio.get_running_loop(), changes.write_atomically, threading.Event()

    def interrupt():
        call.cancel()
        loop.call_soon(loop.call_soon, cancelled.set)

    def write_then_interrupt(path, *arguments, **options):
        write(path, *arguments, **options)
        if path.name == "b":
            loop.call_soon_threadsafe(interrupt)
            cancelled.wait()

    monkeypatch.setattr(changes, "write_atomically", write_then_interrupt)
    body = "*** Update File: a\n-x\n+y\n*** Add File: new/b\n+x\n*** Add File: c\n+x"
    call = asyncio.create_task(tools("apply_patch", input=patch(body)))
    with pytest.raises(asyncio.CancelledError):
        await call
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"a": "x\n"}


async def test_a_save_by_the_user_during_a_patch_is_kept_and_the_rest_taken_back(
    tools, workspace, monkeypatch
):
    make_files(workspace, dict.fromkeys("abc", "x\n"))
    write = changes.write_atomically

    def write_as_the_user_saves(path, *arguments, **options):
        write(path, *arguments, **options)
        if path.name == "b":
            make_files(workspace, dict.fromkeys("bc", "mine"))

    monkeypatch.setattr(changes, "write_atomically", write_as_the_user_saves)
    body = "\n".join(f"*** Update File: {name}\n-x\n+y" for name in "abc")
    assert "change to b could not be taken back" in (await tools("apply_patch", input=patch(body))).output
    assert [(workspace / name).read_text() for name in "abc"] == ["x\n", "mine", "mine"]


async def test_an_edit_keeps_extended_attributes_but_not_the_time(tools, workspace):
    make_files(workspace, {"a": "one"})
    os.utime("a", (0, 0))
    try:
        os.setxattr("a", "user.tag", b"red")
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes")
    await tools("edit", path="a", old_text="one", new_text="")
    assert (os.getxattr("a", "user.tag"), os.path.getsize("a")) == (b"red", 0)
    assert os.path.getmtime("a") > 0
