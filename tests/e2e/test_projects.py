"""Trust, saved rules and sessions belong to a project, whichever folder it is in."""

import shutil

import pytest
from support.agent import MODEL
from support.chat import says
from support.tools import git, make_files
from support.trust import asks, trust_all

import toh_cli
from toh_cli.config.commands import is_model_trusted
from toh_cli.config.project import trust_request
from toh_cli.config.resources import Resources
from toh_cli.config.trust import revoke_trust
from toh_cli.sessions import store
from toh_cli.tools.permissions.rules import save_rule, saved_rules

SETTINGS = {".toh/config.toml": 'mode = "auto"'}
EVERYTHING, NOTHING = (True, ["bash:make *"], 1), (False, [], 0)


@pytest.fixture
def repository(server, tmp_path):
    folder = tmp_path.resolve() / "repository"
    make_files(folder, SETTINGS)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Start")
    server.play(says("ok"))
    return folder


@pytest.fixture
def project(repository):
    """A repository that is trusted, and has a saved rule and a session."""
    trust_all(repository)
    save_rule(repository, "bash:make *")
    toh_cli.run("first", model=MODEL, cwd=repository)
    return repository


def is_trusted(folder):
    return not trust_request(folder)


def kept(folder):
    return is_trusted(folder), saved_rules(folder), len(store.list_sessions(folder))


def renamed(folder, name):
    return folder.rename(folder.with_name(name))


def test_a_worktree_is_the_same_project(project):
    git(project, "worktree", "add", worktree := project.with_name("worktree"))
    assert kept(worktree) == EVERYTHING
    save_rule(worktree, "bash:ls")
    assert "bash:ls" in saved_rules(project)
    make_files(worktree, {".toh/config.toml": 'mode = "full"'})
    assert (is_trusted(worktree), is_trusted(project)) == (False, True)


def test_a_repository_stays_the_same_project_through_several_renames(project):
    for name in ("second", "third"):
        project = renamed(project, name)
        assert kept(project) == EVERYTHING
        assert toh_cli.run("again", cwd=project, continue_=True).ok
    revoke_trust(project)
    assert not is_trusted(project)


def test_a_saved_rule_alone_survives_a_rename(repository):
    save_rule(repository, "bash:make *")
    assert saved_rules(renamed(repository, "second")) == ["bash:make *"]


def test_a_copy_is_another_project_even_once_the_original_is_gone(project):
    copy = shutil.copytree(project, project.with_name("copy"))
    renamed(project, "away")
    assert kept(copy) == NOTHING


@pytest.mark.parametrize("target", [".git", ".git/worktrees/worktree", ".git/worktrees/missing"])
def test_a_forged_git_pointer_inherits_nothing(project, target):
    git(project, "worktree", "add", project.with_name("worktree"))
    make_files(forged := project.with_name("forged"), SETTINGS | {".git": f"gitdir: {project / target}"})
    assert kept(forged) == NOTHING


def test_a_link_to_a_renamed_repository_inherits_nothing(project):
    make_files(forged := project.with_name("forged"), SETTINGS)
    (forged / ".git").symlink_to(renamed(project, "second") / ".git")
    assert kept(forged) == NOTHING


def test_a_session_that_is_resumed_in_a_renamed_folder_belongs_there(cli, server, workspace, monkeypatch):
    server.play(says("ok"))
    id = cli("-m", MODEL, "first", "--json").json["session_id"]
    monkeypatch.chdir(folder := renamed(workspace, "second"))
    cli("-r", id, "second", "--json")
    assert cli("-c", "third", "--json").json["session_id"] == id
    session = store.open_session(id, folder)
    fork = store.fork_session(session)
    session.close()
    fork.close()
    assert {info.id for info in store.list_sessions(folder)} == {id, fork.id}


def test_a_commands_model_needs_trust_and_loses_it_when_it_changes(workspace):
    for model in ("near/coder", "far/coder"):
        make_files(workspace, {".toh/commands/review.md": f"---\nmodel: {model}\n---\nReview it."})
        assert not is_model_trusted(Resources(workspace, True).commands["review"], workspace)
        assert asks(workspace) == [f"let the command /review send your prompts and code to {model}"]
        trust_all(workspace)
        assert is_model_trusted(Resources(workspace, True).commands["review"], workspace)


def test_a_session_from_a_renamed_folder_is_continued_if_it_is_the_newest(server, workspace):
    server.play(says("ok"))
    moved = toh_cli.run("first", model=MODEL).session_id
    folder = renamed(workspace, "second")
    toh_cli.run("begun here", model=MODEL, cwd=folder)
    toh_cli.run("again", resume=moved, cwd=folder)
    assert store.newest_session_id(folder) == moved
