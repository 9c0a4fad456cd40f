import json
import os
import signal
from pathlib import Path

import pytest
from support.agent import MODEL, turn
from support.chat import call, calls, results, says
from support.chat_view import plain_chat, say
from support.program import DEEPSEEK, start
from support.tools import git, make_files
from support.trust import trust_all

from toh_cli.core.errors import TohError
from toh_cli.sessions import store
from toh_cli.sessions.worktree import Worktree, remove_abandoned_worktrees


@pytest.fixture(autouse=True)
def repository(workspace):
    make_files(workspace, {"a.txt": "old\n", "web/b.txt": "", ".gitignore": ".env\n*.cfg\n__pycache__\n"})
    for command in ("init", "add .", "commit -m Start"):
        git(workspace, *command.split())


def branches(workspace):
    return git(workspace, "branch", "--list", "toh/*", "--format=%(refname:short)").decode().split()


def test_a_turn_works_there_and_the_same_name_goes_back_to_it(cli, server, workspace):
    server.play(calls(call("write", path="new.txt", content="work")), says("Done."))
    first = cli("-m", MODEL, "--mode", "auto", "--worktree", "feat/one", "--json", "--no-stdin", "go")
    path = Path(first.json["worktree"]["path"])
    assert (first.json["worktree"]["branch"], first.json["files_changed"]) == ("toh/feat/one", ["new.txt"])
    assert "git merge toh/feat/one" in first.err
    assert not git(workspace, "status", "--short")

    server.play(calls(call("read", path="new.txt")), says("Seen."))
    again = cli("--worktree", "feat/one", "-c", "--json", "--no-stdin", "again").json
    assert (again["session_id"], again["worktree"]["path"]) == (first.json["session_id"], str(path))
    assert "work" in results(server.posts[-1])[-1]

    resumed = ("-r", first.json["session_id"], "--no-stdin", "more")
    assert f"This session began in {path}." in cli(*resumed).err
    assert "began" not in cli("--worktree", "feat/one", *resumed).err


def test_an_interrupt_during_its_removal_leaves_the_result_standing(server, workspace):
    server.play(says("Done."))
    with start(*DEEPSEEK, "--worktree", "idle", "--json", "go") as process:
        assert json.loads(process.stdout.readline())["ok"]
        while process.poll() is None and branches(workspace):
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), branches(workspace)) == (b"", [])


async def test_its_sessions_are_the_projects_but_do_not_take_over_continue(server, workspace):
    server.play(says("ok"))
    in_main, in_worktree = (await turn()).end, (await turn(worktree="idle")).end
    assert not os.path.exists(in_worktree.worktree.path)
    assert {each.id for each in store.list_sessions(workspace)} == {
        in_main.session_id,
        in_worktree.session_id,
    }
    assert store.newest_session_id(workspace) == in_main.session_id


async def test_the_projects_uncommitted_settings_and_their_trust_hold_there(server, workspace):
    make_files(workspace, {".toh/config.toml": 'allow = ["edit:*.txt"]\ndeny = ["edit:a.txt"]'})
    trust_all(workspace)
    server.play(calls(*(call("write", path=name, content="") for name in ("a.txt", "c.txt"))), says("ok"))
    result = (await turn(worktree="w", mode="ask")).end
    assert [each.status for each in result.tool_calls] == ["denied", "ok"]


async def test_from_a_subfolder_the_rest_of_it_can_be_read(server, workspace):
    server.play(calls(call("read", path="../a.txt")), says("ok"))
    await turn(worktree="w", cwd=workspace / "web", mode="ask")
    assert "old" in results(server.posts[-1])[0]


def test_only_the_listed_ignored_files_are_copied_and_they_are_no_work(workspace):
    make_files(
        workspace, {".worktreeinclude": "\ufeff.env \rnotes\r\n", "web/.env": "A=1", "x.cfg": "", "notes": ""}
    )
    worktree = Worktree.open(workspace, "w")
    assert (worktree.path / "web/.env").read_text() == "A=1"
    assert not any((worktree.path / name).exists() for name in ("x.cfg", "notes"))
    make_files(worktree.path, {"__pycache__/a.pyc": ""})
    assert worktree.close() == ""
    assert (worktree.path.exists(), branches(workspace)) == (False, [])


@pytest.mark.parametrize(
    ("files", "commands", "said"),
    [
        ({"a.txt": "new"}, [], "has changes"),
        ({"new.txt": ""}, ["config status.showUntrackedFiles no"], "has changes"),
        ({"a.txt": "new"}, ["commit -am Work"], "has new commits"),
        ({"a.txt": "new"}, ["checkout --detach", "commit -am Work"], "no longer on the branch"),
        ({"a.txt": "new"}, ["update-index --skip-worktree a.txt"], "does not have a.txt"),
        ({"local.cfg": "new"}, [], "does not have local.cfg"),
    ],
)
def test_work_of_any_kind_keeps_it(workspace, files, commands, said):
    worktree = Worktree.open(workspace, "w")
    make_files(worktree.path, files)
    for command in commands:
        git(worktree.path, *command.split())
    assert said in worktree.close()
    assert {name: (worktree.path / name).read_text() for name in files} == files


def test_it_stays_while_another_toh_uses_it_and_goes_after_a_kill(workspace):
    first, killed = Worktree.open(workspace, "w"), Worktree.open(workspace, "w")
    first.close()
    remove_abandoned_worktrees()
    assert killed.path.is_dir()
    os.close(killed._lock)
    remove_abandoned_worktrees()
    assert (killed.path.exists(), branches(workspace)) == (False, [])


def test_its_commits_come_back_after_the_folder_was_removed_and_the_repository_renamed(workspace):
    worktree = Worktree.open(workspace, "w")
    git(worktree.path, "commit", "--allow-empty", "-m", "Work")
    worktree.close()
    git(workspace, "worktree", "remove", worktree.path)
    Worktree.open(workspace, "w").close()
    renamed = workspace.rename(workspace.with_name("renamed"))
    assert "has new commits" in Worktree.open(renamed, "w").close()


@pytest.mark.parametrize("name", ["", "../up", "-b", "two words", "x.lock", "a..b", "/top"])
def test_a_name_that_is_no_plain_branch_name_is_refused(workspace, name):
    with pytest.raises(TohError, match="cannot be named"):
        Worktree.open(workspace, name)


async def test_the_chat_moves_there_with_its_mode_model_and_check(server, workspace):
    async with plain_chat(mode="auto") as chat:
        assert "cannot be named" in await say(chat, "/worktree no good")
        await say(chat, "/check make test")
        await say(chat, "/worktree fix")
    options, worktree = chat.next_start.options, chat.next_start.worktree
    assert (options["cwd"], options["mode"], options["model"]) == (worktree.folder, "auto", MODEL)
    assert (worktree.name, worktree.close(), worktree.path.exists()) == ("fix", "", False)
    assert chat.next_start.handover.check == "make test"


@pytest.mark.parametrize(
    ("name", "text"),
    [("web.pth", "{}"), ("__editable___web_finder.py", "MAPPING: dict[str, str] = {{'web': '{}/web'}}")],
)
async def test_a_check_there_does_not_test_the_checkout_that_is_installed(server, workspace, name, text):
    installed = {f".venv/lib/python3.11/site-packages/{name}": text.format(workspace)}
    make_files(workspace, installed | {".venv/pyvenv.cfg": ""})
    server.play(says("Done."))
    assert (await turn(worktree="w", check='test "${PYTHONPATH%%:*}" = "$PWD"')).end.check.ok


def test_a_list_of_included_files_in_utf_16_is_named(workspace):
    (workspace / ".worktreeinclude").write_text(".env", "utf-16")
    with pytest.raises(TohError, match="worktreeinclude is not UTF-8"):
        Worktree.open(workspace, "w")
    assert branches(workspace) == []


def test_an_included_link_leads_to_the_worktrees_own_code(workspace):
    make_files(workspace, {".worktreeinclude": "web.cfg"})
    (workspace / "web.cfg").symlink_to(workspace / "web")
    worktree = Worktree.open(workspace, "w")
    assert (worktree.path / "web.cfg").readlink() == worktree.path / "web"
    assert (worktree.close(), branches(workspace)) == ("", [])


@pytest.mark.parametrize("kind", ["submodule", "worktree of a bare clone"])
def test_a_checkout_whose_repository_is_elsewhere_has_worktrees_too(cli, server, workspace, tmp_path, kind):
    checkout = (outer := tmp_path / "outer") / "checkout"
    if kind == "submodule":
        git(tmp_path, "init", str(outer))
        git(outer, "-c", "protocol.file.allow=always", "submodule", "add", str(workspace), "checkout")
    else:
        git(tmp_path, "clone", "--bare", str(workspace), str(outer / "bare"))
        git(outer / "bare", "worktree", "add", str(checkout))
    server.play(says("Done."))
    options = ("-C", str(checkout), "-m", MODEL, "--worktree", "one", "--json", "--no-stdin")
    assert cli(*options, "go").json["session_id"] == cli(*options, "-c", "again").json["session_id"]
    assert not branches(checkout)


@pytest.mark.parametrize("command", [("review",), ("--worktree", "one", "--no-stdin", "go")])
def test_a_repository_that_git_refuses_is_not_taken_for_an_empty_one(cli, workspace, command):
    git(workspace, "config", "core.repositoryFormatVersion", "99")
    assert "found 99" in cli(*command, "-m", MODEL, status=2).err
