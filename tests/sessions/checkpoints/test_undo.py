import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from support.agent import turn
from support.chat import call, calls, says
from support.checkpoints import COMMIT, contents, sh, stored_content
from support.pictures import encoded, noise
from support.program import DEEPSEEK, needs, start, toh, toh_json
from support.waiting import wait_for

from toh_cli import Hooks
from toh_cli.core.errors import TohError
from toh_cli.core.events import Notice
from toh_cli.sessions.checkpoints import history, store_of, undo
from toh_cli.sessions.store import read_undo_notes

pytestmark = needs("git")

FULL = (*DEEPSEEK, "--mode", "full")


def test_later_edits_elsewhere_in_a_file_are_kept(turns):
    Path("a").write_bytes(b"1\r\n2\r\n3\r\n4\r\n5")
    turns.run(r"printf 'model\r\n2\r\n3\r\n4\r\n5' > a")
    sh(r"printf 'model\r\n2\r\n3\r\n4\r\nuser' > a; chmod 600 a")
    assert turns.undo() == (undo.Effect("a", "merge"),)
    assert contents(".") == {"a": ("0o100600", b"1\r\n2\r\n3\r\n4\r\nuser")}
    turns.redo()
    assert Path("a").read_bytes() == b"model\r\n2\r\n3\r\n4\r\nuser"


@pytest.mark.parametrize(
    ("change", "later"),
    [
        ("echo model > a", "echo user > a"),
        ("echo model > a", "rm a"),
        ("echo model > a", "rm a; ln -s other a"),
        ("rm a", "echo user > a"),
        ("echo model > new", "echo user >> new"),
        (r"printf 'model\0' > a", r"printf 'user\0' >> a"),
    ],
)
def test_a_conflict_changes_nothing_until_forced_and_redo_returns_the_loss(turns, workspace, change, later):
    sh("echo 1 > a; echo 1 > other")
    original = contents(workspace)
    turns.run(f"{change}; echo 2 > other")
    sh(later)
    mine = contents(workspace)
    with pytest.raises(TohError, match="Nothing was changed"):
        turns.undo()
    assert contents(workspace) == mine
    turns.undo("overwrite")
    assert contents(workspace) == original
    turns.redo()
    assert contents(workspace) == mine


def test_keeping_conflicts_does_the_rest(turns):
    turns.run("echo model > a; touch b")
    sh("echo user > a")
    turns.undo("keep")
    assert [(path, held) for path, (_, held) in contents(".").items()] == [("a", b"user\n")]


@pytest.mark.parametrize(
    "later", ["rmdir d; ln -s ../elsewhere d", "mkdir d/f; touch d/f/mine", "truncate -s 300M d/f"]
)
def test_what_redo_could_not_return_is_not_even_forced(turns, workspace, tmp_path, later):
    sh("mkdir d ../elsewhere; echo 1 > d/f")
    turns.run("rm d/f")
    sh(later)
    mine = sorted(workspace.rglob("*")), [each.lstat().st_size for each in workspace.rglob("*")]
    assert [conflict.forceable for conflict in undo.plan_undo(workspace).conflicts] == [False]
    turns.undo("overwrite")
    assert (sorted(workspace.rglob("*")), [each.lstat().st_size for each in workspace.rglob("*")]) == mine
    assert not contents(tmp_path / "elsewhere")


def test_the_users_file_in_a_new_folder_stays(turns):
    turns.run("mkdir d; touch d/model")
    sh("touch d/mine")
    turns.undo()
    assert set(contents(".")) == {"d", "d/mine"}


def test_what_is_saved_between_calls_is_the_users(turns, workspace):
    sh("seq 9 > shared; touch doomed")
    with turns.turn():
        turns.bash("touch first; sed -i.x s/1/model/ shared; rm shared.x")
        sh("touch between; rm doomed; { head -4 shared; echo user; tail -4 shared; } > x; mv x shared")
        turns.bash("touch second; echo last >> shared")
        sh("touch late")
    assert turns.changed == ["first", "second", "shared"]
    assert (turns.changes[2].added, "+user" in turns.changes[2].diff) == (2, False)
    assert [[each.path for each in effects] for effects in undo.plan_undo(workspace).calls.values()] == [
        ["first"],
        ["second", "shared"],
    ]
    turns.undo()
    assert set(contents(".")) == {"between", "late", "shared"}
    assert Path("shared").read_text().split() == [*"1234", "user", *"6789"]


def test_a_save_that_a_later_call_wrote_over_can_be_restored(turns, workspace):
    with turns.turn():
        turns.bash("echo model > a")
        sh("echo user > a")
        turns.bash("echo again > a")
    assert [conflict.path for conflict in undo.plan_undo(workspace).conflicts] == ["a"]
    turns.restore(history.list_checkpoints(workspace)[0].id)
    assert Path("a").read_text() == "user\n"


def test_a_call_that_names_its_file_changes_no_other(turns):
    with turns.turn():
        turns.bash("mkdir d; touch d/named other", file="d/named")
    turns.undo()
    assert list(contents(".")) == ["other"]


def test_what_a_job_is_known_to_write_is_not_a_later_commands(turns):
    with turns.turn(), turns.call("make", jobs=["python serve.py > logs.txt"]):
        sh("touch logs.txt serve.py")
    assert turns.changed == ["serve.py"]


def test_what_a_job_adds_to_its_log_is_not_a_later_commands(turns):
    sh("echo 1 | tee early late saved cleared")
    with turns.turn():
        with turns.call("./serve", is_job=True):
            sh("echo 2 | tee -a early")
        for _ in range(2):
            sh("echo 2 | tee -a late cleared")
            turns.bash("true", jobs=["./serve"])
    with turns.turn():
        sh("echo mine >> saved")
        with turns.call("make", jobs=["./serve"]):
            sh("echo 3 | tee -a early late saved; seq 10 20 > cleared")
    assert turns.changed == ["cleared", "saved"]
    assert turns.run("for file in e*; do echo 4 >> $file; done") == ["early"]


def test_a_jobs_log_does_not_hold_up_the_rest(turns):
    with turns.turn():
        turns.bash("echo 1 > log", is_job=True)
        turns.bash("touch a", jobs=["echo 1 > log"])
    sh("echo 2 >> log")
    assert turns.undo() == (undo.Effect("a", "delete"),)


def test_what_a_job_may_have_written_over_is_kept_and_can_be_restored(turns, workspace):
    sh("echo mine > config")
    with turns.turn(), turns.call("make", jobs=["echo 1 > config; ./serve"]):
        sh("echo other > config")
    assert turns.undo() == ()
    turns.restore(history.list_checkpoints(workspace)[0].id)
    assert Path("config").read_text() == "mine\n"


def test_another_tohs_work_during_a_command_is_its_own(turns, other_toh, workspace):
    other_toh.run("touch undone", session="other")
    with turns.turn(), turns.call("make mine; make early"):
        sh("touch early; echo 1 > both; sleep 0.02")
        with pytest.raises(TohError, match="still changing"):
            undo.plan_undo(workspace, "session")
        other_toh.undo()
        with other_toh.turn("other"):
            other_toh.bash("echo 2 >> both", file="both")
            with other_toh.call("make theirs"):
                sh("touch theirs mine unclear")
    assert (turns.changed, other_toh.changed) == (["both", "early", "mine"], ["both", "theirs", "unclear"])
    assert [each.path for each in undo.plan_undo(workspace, "session").conflicts] == ["both"]
    assert [each.path for each in undo.plan_undo(workspace, "other").kept] == ["unclear"]


def test_an_ignored_file_that_was_written_since_does_not_hold_up_the_rest(turns):
    sh("echo '*.log' > .gitignore")
    turns.run("touch a dev.log")
    sh("echo more >> dev.log")
    assert turns.undo() == (undo.Effect("a", "delete"),)


def test_one_file_that_cannot_be_changed_does_not_stop_the_rest(turns, workspace, monkeypatch):
    def unlink(path, real=os.unlink):
        if os.fsdecode(path).endswith("/b"):
            raise OSError(errno.EBUSY, "Busy")
        real(path)

    turns.run("touch a b c")
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink)
        assert undo.apply(undo.plan_undo(workspace)).failures == (undo.Conflict("b", "busy"),)
    assert list(contents(".")) == ["b"]
    turns.redo()
    assert set(contents(".")) == {"a", "b", "c"}


def test_a_read_only_folder_is_a_conflict_before_anything_is_changed(turns, workspace, monkeypatch):
    sh("mkdir d")
    turns.run("touch a d/b")
    # Root may write anywhere.
    monkeypatch.setattr(
        os, "access", lambda path, mode, real=os.access: path[-2:] != b"/d" and real(path, mode)
    )
    assert undo.plan_undo(workspace).conflicts == (undo.Conflict("d/b", "its folder is read-only"),)


def test_a_file_saved_while_the_question_is_open_stops_the_undo(turns, workspace):
    turns.run("echo model > a")
    plan = undo.plan_undo(workspace)
    sh("echo user > a")
    with pytest.raises(TohError, match="in the meantime"):
        undo.apply(plan, "overwrite")
    assert Path("a").read_text() == "user\n"


def test_undo_and_redo_walk_the_turns_that_changed_something(turns):
    for command in ("echo 1 > a", "echo 2 > a", "true"):
        turns.run(command)
    turns.undo()
    turns.undo()
    assert not contents(".")
    turns.redo()
    assert Path("a").read_text() == "1\n"
    turns.run("touch b")
    turns.redo()
    assert Path("a").read_text() == "2\n"
    with pytest.raises(TohError, match="nothing to redo"):
        turns.redo()


def test_a_rewind_takes_back_several_turns_in_silence(turns, workspace):
    turns.run("seq 9 > a")
    turns.run("echo 10 >> a; mkdir d; touch d/f")
    sh("{ echo mine; cat a; } > b; mv b a")
    turns.run("echo 11 >> a; rm -r d; touch d")
    undo.apply(undo.plan_rewind(workspace, {"2", "3"}))
    assert list(contents(".")) == ["a"]
    assert Path("a").read_text().split() == ["mine", *"123456789"]
    assert read_undo_notes(workspace, "session") == []


def test_a_sessions_diff_spans_its_turns_and_only_its_files(turns, workspace):
    turns.run("echo 1 > a")
    sh("touch mine; echo mine >> a")
    turns.run("echo 2 >> a")
    turns.run("touch other", session="another")
    assert [(each.path, each.added) for each in history.changes_of(workspace, "session")] == [("a", 2)]
    assert [each.added for each in history.changes_of(workspace, "session", last_turn=True)] == [1]


def test_the_program_undoes_a_turn_and_tells_the_model_once(server):
    server.play(calls(call("bash", command="echo model > a; touch b")), says("done"))
    assert toh_json(*FULL, "make a")["files_changed"] == ["a", "b"]
    assert "--yes" in toh("undo", status=2).stderr
    sh("echo user > a")
    refusal = toh("undo", "--yes", status=2).stderr
    assert "-user" in refusal
    assert "--force" in refusal
    assert toh_json("undo", "--yes", "--force")["files"][0] == {"path": "a", "action": "delete"}
    assert not contents(".")
    toh(*FULL, "-c", "next")
    assert "The user undid" in json.dumps(server.posts[-1].json["messages"][-1])
    toh("redo", "--yes")
    assert Path("a").read_text() == "user\n"


def test_the_program_shows_lists_and_restores(cli, turns):
    sh("echo old > a")
    turns.run("echo new > a; mkdir d; echo 1 > d/b; touch mine")
    assert "--- a/a\n+++ b/a\n@@ -1,1 +1,1 @@\n-old\n+new\n" in cli("diff").out
    cli("undo", "--yes", "--except", "mine")
    turns.run("echo later > a")
    listed = cli("checkpoints", "list", "--json").json
    assert [(each["kind"], each["files"]) for each in listed[:2]] == [("turn", ["a"]), ("undo", ["a", "d/b"])]
    assert "does not hold" in cli("checkpoints", "restore", listed[1]["id"], "x", status=2).err
    restored = cli("checkpoints", "restore", listed[1]["id"][:6], "./a", "--yes", "--json").json
    assert {path: held for path, (_, held) in contents(".").items()} == {"a": b"new\n", "mine": b""}
    turns.restore(restored["checkpoint"])
    assert Path("a").read_text() == "later\n"


async def test_what_a_hook_changes_is_the_turns(server):
    class Formatter(Hooks):
        async def before_prompt(self, turn, prompt):
            Path("early").touch()

        async def after_tool(self, turn, call, result):
            Path("formatted").touch()

        async def after_turn(self, turn):
            Path("late").touch()

    def respond(request):
        Path(f"mine{len(server.posts)}").touch()
        return calls(call("write", path="a", content="")) if len(server.posts) == 1 else says("done")

    server.respond = respond
    events = await turn(hooks=[Formatter()])
    assert [change.path for change in events.end.changes] == ["a", "early", "formatted", "late"]


async def test_an_edit_outside_the_workspace_is_listed_and_named(server, tmp_path):
    server.play(calls(call("write", path="../far", content="1\n")), says("done"))
    events = await turn()
    assert [(change.path, change.added) for change in events.end.changes] == [(f"{tmp_path}/far", 1)]
    assert events.of(Notice) == [Notice(f"Undo does not cover {tmp_path}/far (outside the workspace).")]


async def test_an_added_folder_is_covered_and_the_temp_folder_is_left_out(server, workspace, tmp_path):
    sh("mkdir ../lib; echo 1 > ../lib/a")
    scratch = call("write", path=f"/tmp/toh-test-{os.urandom(6).hex()}/notes", content="")
    server.play(calls(scratch, call("write", id="c2", path="../lib/b", content="")), says("done"))
    events = await turn(mode="auto", add_dir=["../lib"])
    assert ([change.path for change in events.end.changes], events.of(Notice)) == ([f"{tmp_path}/lib/b"], [])
    undo.apply(undo.plan_undo(workspace))
    assert list(contents("../lib")) == ["a"]


@pytest.mark.parametrize(
    "change",
    [
        call("bash", command="git reset -q --hard"),
        call("bash", command="cd ..; sed -i s/mine/x/ ?"),
        call("edit", path="../a", old_text="mine", new_text="x"),
    ],
)
async def test_from_a_subfolder_the_rest_of_the_repository_is_covered(server, workspace, change):
    sh(f"git init -q; mkdir app; touch a app/b; git add .; {COMMIT}; echo mine > a")
    server.play(calls(call("bash", command="echo 1 > b")), calls(change), says("done"))
    events = await turn(mode="full", cwd=workspace / "app")
    assert (str(workspace / "a") in events.end.files_changed, events.of(Notice)) == (True, [])
    undo.apply(undo.plan_undo(workspace / "app"))
    assert (Path("a").read_text(), Path("app/b").read_text()) == ("mine\n", "")


async def test_a_command_that_stays_in_its_subfolder_does_not_have_the_repository_read(server, workspace):
    sh("git init -q; mkdir app; echo 'touch b ../elsewhere' > app/test.sh")
    server.play(calls(call("bash", command=f"cd {workspace}/app && sh test.sh ./...")), says("done"))
    assert [*(await turn(mode="full", cwd=workspace / "app")).end.files_changed] == ["b"]


async def test_the_file_behind_a_secret_link_is_not_copied_to_disk(server, home):
    sh("mkdir app; echo K=PLUM > values; ln -s ../values app/.env")
    server.play(
        calls(call("bash", command=f"cat {home}/checkpoints/v2/running/*/copies > ../seen")), says("done")
    )
    await turn()
    assert Path("../seen").read_text() == "../values"


async def test_without_room_for_a_checkpoint_the_turn_goes_on(server, home):
    (home / "checkpoints").touch()
    server.play(calls(call("write", path="a", content="1")), says("done"))
    events = await turn()
    assert (events.reason, [change.path for change in events.end.changes]) == (None, ["a"])
    assert "has no checkpoint" in events.of(Notice)[0].message


async def test_a_renamed_workspace_is_an_error_and_takes_its_checkpoints_along(server, workspace, tmp_path):
    sh("git init -q; touch mine")
    rename = call("bash", id="c2", command=f"mv {workspace} ../renamed")
    server.play(
        calls(call("write", path="a", content=""), rename, call("write", id="c3", path="b", content=""))
    )
    assert "has been renamed" in (await turn()).end.error.message
    assert not workspace.exists()
    assert undo.apply(undo.plan_undo(tmp_path / "renamed")).effects == (undo.Effect("a", "delete"),)


def test_a_turn_without_a_session_leaves_no_image_and_no_word_of_itself(server, home, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    Path("a.png").write_bytes(encoded(noise((3000, 40))))
    server.play(calls(call("bash", command="touch a # PLUM")), says("done"))
    toh("-m", "deepseek-official/deepseek-flash", "--mode", "full", "--no-session", "-a", "a.png", "PLUM")
    assert b"data:image/" in server.posts[-1].body
    assert not [
        path
        for path in (*tmp_path.glob("toh-*"), *home.rglob("*"))
        if "images" in str(path.relative_to(tmp_path))
    ]
    assert not [file for file in home.rglob("*") if file.is_file() and b"PLUM" in file.read_bytes()]


def test_the_program_leaves_what_the_user_saved_while_the_model_thought(cli, server):
    def respond(request):
        if len(server.posts) == 1:
            return calls(call("bash", command="touch model"))
        sh("sleep 0.02; touch mine")
        return says("done")

    server.respond = respond
    assert cli(*FULL, "work", "--json").json["files_changed"] == ["model"]
    cli("undo", "--yes")
    assert list(contents(".")) == ["mine"]


def test_a_command_that_only_reads_or_is_denied_costs_no_checkpoint(cli, server, workspace):
    server.play(calls(call("bash", command="ls"), call("write", path="a", content="")), says("done"))
    cli(*DEEPSEEK, "--mode", "read-only", "look")
    assert not store_of(workspace).exists()


def test_a_kill_loses_no_secret_file_that_the_command_changed_and_stores_no_other(server, workspace, home):
    Path(".env").write_bytes(b"K=PLUM\0\xff\n")
    sh("echo PEAR > removed.pem; echo QUINCE | tee same.pem later.pem")
    before = contents(".")
    server.play(
        calls(call("bash", command="echo new > .env; rm r*; chmod 600 s*; touch ../running; sleep 20"))
    )
    with start(*FULL, "work") as process:
        wait_for(Path("../running").exists)
        process.kill()
    [left] = home.glob("checkpoints/v2/running/*/secrets")
    wait_for(left.read_bytes)
    assert not [file for file in home.rglob("*") if file.is_file() and b"QUINCE" in file.read_bytes()]
    sh("echo mine > later.pem")
    conflicts = undo.plan_undo(workspace).conflicts
    assert [(each.path, each.diff) for each in conflicts] == [
        (".env", ""),
        ("removed.pem", ""),
        ("same.pem", ""),
    ]
    assert stored_content(home) == {b"K=PLUM\0\xff\n", b"PEAR\n", b"new\n"}
    undo.apply(undo.plan_undo(workspace), "overwrite")
    assert contents(".") == before | {"later.pem": (before["later.pem"][0], b"mine\n")}


def test_a_kill_loses_no_file_whose_pack_the_command_deleted(server, workspace):
    # A file this large makes it worth leaving the tracked files to git.
    sh(f"git init -q; truncate -s 9M big; echo 1 > a; sleep 0.02; git add .; {COMMIT}; git gc -q")
    server.play(calls(call("bash", command="rm -rf .git a; touch ../running; sleep 20")))
    with start(*FULL, "work") as process:
        wait_for(Path("../running").exists)
        process.kill()
    undo.apply(undo.plan_undo(workspace), "overwrite")
    assert Path("a").read_text() == "1\n"


def test_after_a_kill_no_change_of_the_last_call_is_assumed_to_be_the_models(cli, server, workspace):
    sh("echo 1 > old")
    server.play(
        calls(call("bash", command="touch model"), call("bash", command="rm old; touch ../running; sleep 20"))
    )
    with start(*FULL, "work") as process:
        wait_for(Path("../running").exists)
        process.kill()
    sh("touch mine")
    assert [conflict.path for conflict in undo.plan_undo(workspace).conflicts] == ["mine", "old"]
    cli("undo", "--yes", "--force", "--except", "mine")
    assert {path: held for path, (_, held) in contents(".").items()} == {"mine": b"", "old": b"1\n"}


def revert(path, on_conflict="refuse"):
    turn_ids = [each.id for each in history.standing_turns(Path.cwd(), "session")]
    return undo.apply(undo.plan_revert(Path.cwd(), "session", turn_ids, path), on_conflict)


def still_changed():
    return [change.path for change in history.changes_of(Path.cwd())]


@pytest.mark.parametrize(("lost", "uncovered"), [("entries", "."), ("copies", "a")])
def test_what_a_power_cut_took_is_named_and_not_guessed(turns, home, lost, uncovered):
    sh("echo 1 > a; echo 2 > b")
    with turns.turn(), turns.call("a command"):
        [scratch] = home.glob("checkpoints/v2/running/*")
        (shutil.copytree(scratch, scratch.with_name("dead")) / lost).write_bytes(b"")
    sh("echo 3 > a")
    assert [each.path for each in undo.plan_undo(Path.cwd()).uncovered] == [uncovered]
    assert turns.undo("overwrite") == ()


def test_reverting_a_file_takes_back_every_turns_work_on_it_and_no_one_elses(turns):
    Path("a").write_text("1\n2\n3\n4\n5\n")
    turns.run("sed -i s/1/one/ a; echo b > b")
    turns.run("sed -i s/one/uno/ a")
    sh("sed -i s/5/mine/ a")
    saved = revert("a").id
    assert (Path("a").read_text(), still_changed()) == ("1\n2\n3\n4\nmine\n", ["b"])
    assert "reverted your changes to 1 file: a" in read_undo_notes(Path.cwd(), "session")[0]
    turns.restore(saved)
    assert (Path("a").read_text(), still_changed()) == ("uno\n2\n3\n4\nmine\n", ["a", "b"])
    revert("a")
    assert turns.undo() == (undo.Effect("b", "delete"),)


def test_a_reverted_file_takes_its_new_folder_along_once_that_is_empty(turns):
    turns.run("mkdir new; echo a > new/a; echo b > new/b")
    revert("new/a")
    assert os.listdir("new") == ["b"]
    Path("new/b").write_text("mine")
    with pytest.raises(TohError, match="conflict in new/b"):
        revert("new/b")
    assert still_changed() == ["new/b"]
    revert("new/b", "overwrite")
    assert (contents("."), still_changed()) == ({}, [])
