import random
import re
import stat

import pytest
from support.tools import make_files

from toh_cli.core.diffs import describe_change
from toh_cli.core.errors import ToolError
from toh_cli.tools.changes import TextFile
from toh_cli.tools.file_tools import EditArguments, EditTool

BOM = b"\xef\xbb\xbf"
EDITS = {
    "bom and crlf": (BOM + b"a = 1\r\nb = 2\r\n", "a = 1\nb = 2", "a\nb\nc", BOM + b"a\r\nb\r\nc\r\n"),
    "mixed endings": (b"a\r\nb\nc\r\n", "b", "x\ny", b"a\r\nx\ny\nc\r\n"),
    "no last newline": (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
    "crlf from the model": (b"a\nb\n", "a\r\nb", "c\r\nd", b"c\nd\n"),
    "spaces for tabs": (
        b"all:\n\tcc a\n",
        "all:\n    cc a\n",
        "all:\n    cc b\n    ld\n",
        b"all:\n\tcc b\n\tld\n",
    ),
    "deeper spaces": (
        b"\t\tx()\n",
        "        x()",
        "        if y {\n            x()",
        b"\t\tif y {\n\t\t\tx()\n",
    ),
    "tabs for spaces": (b"if a:\n  b\n", "if a:\n\tb", "if a:\n\tif c:\n\t\tb", b"if a:\n  if c:\n    b\n"),
    "a tab too many": (b"f {\n\tx\n}\n", "\tf {\n\t\tx", "\tf {\n\t\ty", b"f {\n\ty\n}\n"),
    "indent left out": (b"    a\n    b\n", "a\nb", "a\nc", b"    a\n    c\n"),
    "trailing blanks": (b"a  \nb\n", "a\nb", "a\nc", b"a  \nc\n"),
    "blanks in a part": (b"x = a \ny = b \n", "a\ny", "a\nz", b"x = a \nz = b \n"),
    "blank line from mid-indent": (b"  a\n \n  b\n", "a\n\n  b", "c", b"  c\n"),
    "bom from the model": (BOM + b"a\n", "\ufeffa", "\ufeffb", BOM + b"b\n"),
    "windows-1252": (b"x = 1\ncaf\xe9\n", "x = 1", "x = 2", b"x = 2\ncaf\xe9\n"),
    "gbk": ("a\n中文".encode("gbk"), "a", "b", "b\n中文".encode("gbk")),
    "no escapes": (b"a", "a", r"\1 $& \n", rb"\1 $& \n"),
}
REFUSALS = {
    "twice": (b"a\nb\na\n", "a", "c", "2 places (lines 1, 3)"),
    "twice, quoted": (b"x\na\ny\nz\na\n", "a", "c", "1|x\n2|a\n3|y\n--\n4|z\n5|a"),
    "overlapping": (b"aaa", "aa", "b", "2 places"),
    "loosely twice": (b"\ta\n\t\ta\n", "  a", "  b", "whitespace differs"),
    "inner spacing": (
        b"x\nf(a,\tb)\n",
        "f(a, b)",
        "g",
        "whitespace differs. The nearest lines are:\n1|x\n2|f(a,\tb)",
    ),
    "other structure": (b"if a:\n    b\nc\n", "if a:\n    b\n    c", "d", "whitespace differs"),
    "near": (b"total = price * count\n", "total = prize * count", "y", "1|total = price * count"),
    "absent": (b"a\n", "something else", "y", "Nothing like it"),
    "empty": (b"a", "", "b", "empty"),
    "same": (b"a", "a", "a", "nothing would change"),
    "other encoding": (b"a caf\xe9", "a", "é", "not UTF-8"),
    "half a character": ("表".encode("shift_jis"), "\\", "/", "inside a character"),
    "lone cr": (b"a\rb\r", "a\nb", "c", "lone CR"),
    "utf-16": ("a".encode("utf-16"), "a", "b", "UTF-16"),
}


@pytest.mark.parametrize(("before", "old", "new", "after"), EDITS.values(), ids=EDITS)
async def test_an_edit_changes_only_what_it_means(tools, workspace, before, old, new, after):
    (workspace / "f").write_bytes(before)
    result = await tools("edit", path="f", old_text=old, new_text=new)
    assert (result.status, (workspace / "f").read_bytes()) == ("ok", after), result.output
    assert "\r" not in result.change.diff


@pytest.mark.parametrize(("before", "old", "new", "says"), REFUSALS.values(), ids=REFUSALS)
async def test_an_uncertain_edit_is_refused_with_the_reason(tools, workspace, before, old, new, says):
    (workspace / "f").write_bytes(before)
    result = await tools("edit", path="f", old_text=old, new_text=new)
    assert (result.status, (workspace / "f").read_bytes()) == ("error", before)
    assert says in result.output


async def test_a_link_stays_a_link_and_the_mode_is_kept(tools, workspace):
    make_files(workspace, {"scripts/run.sh": "old old"})
    script = workspace / "scripts/run.sh"
    script.chmod(0o755)
    (workspace / "run.sh").symlink_to("scripts/run.sh")
    result = await tools("edit", path="run.sh", old_text="old", new_text="new", replace_all=True)
    assert (workspace / "run.sh").is_symlink()
    assert (script.read_text(), stat.S_IMODE(script.stat().st_mode)) == ("new new", 0o755)
    assert result.change.path == "scripts/run.sh"


def revise(arguments, file, redactor):
    [edit] = EditTool().file_edits(arguments)
    edit.revise(file, redactor)
    return file


def random_text(rng, most):
    return "".join(rng.choices(["a", "b", "é", " ", "\t", "\n", "\n"], k=rng.randint(0, most)))


async def test_any_exact_edit_is_a_plain_replacement_in_the_files_own_format(tools):
    rng = random.Random(1)
    redactor = tools.workspace.result_redactor
    for _ in range(3000):
        text, new = "\n" + random_text(rng, 30), random_text(rng, 5)
        start = rng.randrange(len(text))
        old, every = text[start : start + rng.randint(1, 8)], rng.random() < 0.5
        bom, ending = rng.choice([b"", BOM]), rng.choice(["\n", "\r\n"])
        file = TextFile.decode("f", bom + text.replace("\n", ending).encode())
        arguments = EditArguments("f", old, new, every)
        if old == new or (not every and text.find(old) != text.rfind(old)):
            with pytest.raises(ToolError):
                revise(arguments, file, redactor)
        else:
            expected = bom + text.replace(old, new).replace("\n", ending).encode()
            assert revise(arguments, file, redactor).encode() == expected


async def test_any_loose_edit_changes_no_other_text(tools):
    rng, made = random.Random(2), 0
    redactor = tools.workspace.result_redactor
    for _ in range(3000):
        text, old = random_text(rng, 30), random_text(rng, 6)
        try:
            revised = revise(
                EditArguments("f", old, old + "X"), TextFile.decode("f", text.encode()), redactor
            ).text
        except ToolError:
            continue
        made += old not in text
        assert "".join(revised.split()).replace("X", "", 1) == "".join(text.split())
    assert made > 50


def patched(lines, diff):
    result, position = [], 0
    for line in diff.splitlines():
        if header := re.match(r"@@ -(\d+),(\d+)", line):
            start = int(header[1]) - (header[2] != "0")
            result += lines[position:start]
            position = start
            continue
        if line[0] != "+":
            assert lines[position] == line[1:]
            position += 1
        if line[0] != "-":
            result.append(line[1:])
    return result + lines[position:]


def test_any_diff_turns_the_old_text_into_the_new(monkeypatch):
    monkeypatch.setattr("toh_cli.core.diffs._BLOCK", 3)
    rng = random.Random(3)
    for _ in range(1000):
        words = [str(n) for n in range(rng.choice([2, 10, 200]))]
        old = rng.choices(words, k=rng.randint(0, 40))
        new = list(old)
        for _ in range(rng.randint(0, 5)):
            at = rng.randint(0, len(new))
            new[at : at + rng.randint(0, 3)] = rng.choices(words, k=rng.randint(0, 3))
        change = describe_change("f", *("".join(f"{line}\n" for line in side) for side in (old, new)))
        assert patched(old, change.diff) == new
        assert change.added - change.removed == len(new) - len(old)


@pytest.mark.parametrize("line", ["row {}", "same"])
def test_the_diff_of_a_large_file_holds_only_what_changed(line):
    old = [line.format(n) for n in range(50_000)]
    new = [f"{text}!" if n % 100 == 0 else text for n, text in enumerate(old)]
    change = describe_change("f", "\n".join(old), "\n".join(new))
    assert (change.added, change.removed) == (500, 500)
