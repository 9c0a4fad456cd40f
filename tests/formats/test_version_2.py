"""The formats that have a second version. As with the first, the samples are never edited."""

import marshal
import shutil
from pathlib import Path

import msgspec
from support.checkpoints import contents
from support.tools import make_files

from toh_cli.agent.attempts.results import remove_abandoned
from toh_cli.config.project import settings_items
from toh_cli.core.paths import name_for
from toh_cli.sessions.checkpoints import frame, read_frames
from toh_cli.sessions.store import read_undo_notes

SAMPLES = Path(__file__).with_name("v2")


def unpack(sample, target, workspace):
    """Copies a sample as if it had been made in the test's folder."""

    def moved(value):
        if isinstance(value, dict):
            return {moved(key): moved(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(moved, value)]
        return value.replace(b"/home/user/project", bytes(workspace)) if isinstance(value, bytes) else value

    shutil.copytree(SAMPLES / sample, target, copy_function=shutil.copyfile)
    for file in target.glob("*/*"):
        if file.name == "secrets":
            file.write_bytes(marshal.dumps(moved(marshal.loads(file.read_bytes()))))
        elif file.name in ("activity", "entries") or file.suffix == ".log":
            records = read_frames(file.read_bytes(), msgspec.msgpack.Decoder())
            file.write_bytes(b"".join(frame(moved(record)) for record in records))


def texts(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_checkpoints_redo_and_undo(cli, home, workspace):
    """Two turns, of which the second was undone."""
    store = home / "checkpoints/v2" / name_for(workspace)
    shutil.copytree(SAMPLES / "checkpoints", store, copy_function=shutil.copy)
    Path("a.txt").write_text("two\n")
    Path("link").symlink_to("a.txt")
    cli("redo", "--yes")
    assert Path("a.txt").read_text() == "three\n"
    cli("undo", "--yes")
    assert "big: over 10 MiB" in cli("undo", "--yes").err
    assert contents(workspace) == {
        "a.txt": ("0o100644", b"one\n"),
        "sub": ("0o40700", False),
        "sub/private.txt": ("0o100644", b"private\n"),
    }


def test_a_reverted_file_stays_so_and_the_model_is_to_be_told(cli, home, workspace):
    unpack("reverted", home / "checkpoints/v2" / name_for(workspace), workspace)
    make_files(workspace, {"a.txt": "two\n", "b.txt": "two\n"})
    assert "reverted your changes to 1 file: b.txt" in read_undo_notes(workspace, "e0f1287800c9")[0]
    cli("undo", "--yes")
    assert texts(workspace) == {"a.txt": "one\n", "b.txt": "two\n"}


def test_what_a_toh_left_that_was_killed_during_a_call_is_undone_by_force(cli, home, workspace):
    unpack("running", home / "checkpoints/v2/running", workspace)
    make_files(workspace, {"a.txt": "two\n", "b.txt": "same\n", "c.txt": "new\n", ".env": "K=new\n"})
    cli("undo", "--yes", "--force")
    assert texts(workspace) == {"a.txt": "one\n", "b.txt": "same\n", ".env": "K=old\n"}


def test_an_attempt_that_a_kill_left_half_applied_is_taken_back(home, workspace):
    unpack("attempts", home / "cache/attempts", workspace)
    make_files(workspace, {"a.txt": "two\n"})
    assert "taken back" in "".join(remove_abandoned())
    assert texts(workspace) == {"a.txt": "one\n"}


def test_trust_stands_for_each_file(home, workspace):
    shutil.copytree(SAMPLES / "trust/project", workspace, dirs_exist_ok=True, copy_function=shutil.copy)
    (home / "trusted").mkdir()
    shutil.copy(SAMPLES / "trust/record.json", home / "trusted" / f"{name_for(workspace)}.json")
    assert [item.state for item in settings_items(workspace)] == ["loaded"] * 4
