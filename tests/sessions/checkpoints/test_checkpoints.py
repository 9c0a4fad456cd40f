import errno
import os
import stat
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from support.agent import turn
from support.chat import call, calls, says
from support.checkpoints import COMMIT, Turns, contents, sh, stored_content
from support.program import needs

from toh_cli.core.errors import TohError
from toh_cli.core.file_tree import FileTree
from toh_cli.core.ignore import IgnoreRules
from toh_cli.sessions import checkpoints
from toh_cli.sessions.checkpoints import baseline, history, recorder, undo

pytestmark = needs("git")

ODD_NAMES = r"""for n in 'a b' $'new\nline' '-rf' '*' ':(top)x' '"q"' '世界' $'tab\t' 'git~1'; do %s; done"""
ROUND_TRIPS = {
    "edits": ("echo 1 > a; echo 2 > b", "echo 3 >> a; rm b; echo 4 > c"),
    "through a new link": ("mkdir d; echo 1 > d/a", "ln d/a b; echo 2 >> b"),
    "attributes": (
        r"""printf '* text=auto eol=lf ident\n*.u working-tree-encoding=UTF-16\n' > .gitattributes
        printf 'a\r\nb\n$Id: x $\r\n' > mixed; printf '\xff\xfea\0' > wide.u""",
        "rm mixed wide.u",
    ),
    "modes": ("touch a b c; chmod 600 a; chmod 750 b; chmod 444 c", "rm -f a b c"),
    "chmod alone": ("touch a b c; chmod 600 b", "chmod 600 a; chmod 644 b; chmod +x c"),
    "private folder": ("mkdir -p d/e; chmod 700 d; touch d/e/f", "rm -r d"),
    "links": ("echo x > t; ln -s t l; ln -s nowhere m; echo f > f", "rm l m f; echo y > l; ln -s t f"),
    "file to folder": ("echo x > p", "rm p; mkdir -p p/q; touch p/q/r"),
    "file to empty folder": ("echo x > p; touch z", "rm p; mkdir p"),
    "folder to link": ("mkdir d e; echo 1 > d/f; echo 2 > e/f", "rm -r d; ln -s e d"),
    "moved folder": ("mkdir src; echo 1 > src/f", "mv src lib"),
    "new folders": ("mkdir empty", "mkdir -p new/deep; touch new/deep/f empty/f empty/.gitignore"),
    "odd names": (ODD_NAMES % 'echo x > "./$n"', ODD_NAMES % 'echo y >> "./$n"'),
    "nested repositories": (
        "git init -q; git init -q a; git init -q a/b; echo 1 > a/f; echo 2 > a/b/f",
        "echo 3 > a/f; rm a/b/f; touch a/b/new",
    ),
    "forced past .gitignore": ("git init -q; echo '*.o' > .gitignore; touch a.o; git add -f a.o", "rm a.o"),
    "many files": ("mkdir d; for n in $(seq 250); do echo $n > d/$n; done", "rm d/1?"),
    "empty folders": ("mkdir old", "rmdir old; mkdir -p new/deep"),
    "folder's mode": ("mkdir d; touch d/f", "chmod 700 d"),
    "read-only folder": ("true", "mkdir d; touch d/f; chmod 555 d"),
    "archive": (
        "mkdir ../s; echo 1 > ../s/f; touch -t 200101010000 ../s/f; tar -C .. -cf ../s.tar s",
        "tar xf ../s.tar",
    ),
    "ignored files": (
        "git init -q; printf '.env\\nlocal/' > .gitignore; mkdir local; echo 1 | tee .env local/a.cfg",
        "git clean -fdxq",
    ),
    "renamed and edited": ("echo 1 > a; sleep 0.02", "mv a b; echo 2 >> b"),
    "made elsewhere": ("true", "echo 1 > ../made; mv ../made ."),
    "named in packages": (
        "mkdir -p node_modules/x; echo 1 > node_modules/x/f",
        "sed -i.x s/1/2/ node_modules/x/f; rm node_modules/x/*.x",
    ),
    "named among many ignored files": (
        "echo d > .gitignore; mkdir d; touch d/{1..201}",
        "echo 1 > d/1",
    ),
    "same size and second": ("echo 1 > a", "echo 2 > a"),
}


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("case", ROUND_TRIPS)
def test_undo_and_redo_are_exact(workspace, case, watch):
    setup, change = ROUND_TRIPS[case]
    sh(setup)
    before = contents(workspace)
    with closing(Turns(watch)) as turns:
        turns.run(change)
    after = contents(workspace)
    turns.undo()
    assert contents(workspace) == before != after
    turns.redo()
    assert contents(workspace) == after
    assert not turns.notices


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_owners_come_back(turns):
    sh("mkdir d; touch d/f g; chown -R 12:34 d g")
    turns.run("rm -r d; chown 0:0 g")
    turns.undo()
    assert {(os.stat(path).st_uid, os.stat(path).st_gid) for path in ("d", "d/f", "g")} == {(12, 34)}


def test_a_file_keeps_its_extended_attributes(turns):
    sh("echo 1 > a; touch -t 200101010000 a")
    try:
        os.setxattr("a", "user.tag", b"red")
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes")
    turns.run("echo 2 > a; touch -t 200101010000 a")
    turns.undo()
    assert os.getxattr("a", "user.tag") == b"red"
    assert os.path.getmtime("a") > 10**9  # A build must see that it has changed.


def test_the_workspaces_own_mode_comes_back(turns):
    sh("chmod 755 .; touch f")
    turns.run("chmod -R a-w .")
    assert turns.undo() == (undo.Effect("./", "restore"), undo.Effect("f", "restore"))
    assert stat.S_IMODE(os.stat(".").st_mode) == 0o755


def test_hard_links_stay_one_file_and_a_later_backup_is_left_alone(turns):
    sh("mkdir d; echo 1 > a; ln a d/b")
    turns.run("echo 2 >> a")
    sh("ln a ../backup")
    turns.undo()
    assert os.path.samefile("a", "d/b")
    assert (Path("a").read_text(), Path("../backup").read_text()) == ("1\n", "1\n2\n")
    turns.redo()
    assert os.path.samefile("a", "d/b")


def test_a_name_that_is_not_text_comes_back(turns):
    try:
        Path(os.fsdecode(b"caf\xe9")).write_text("x")
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert turns.run("rm caf*") == ["caf\\xe9"]
    turns.undo()
    assert os.listdir(b".") == [b"caf\xe9"]


def test_changes_carry_their_own_hunks_and_counts(turns):
    sh(r"echo old > a; printf '\0' > binary; echo f > link; touch mode; echo 'diff --git x' > z")
    turns.run(r"echo new > a; printf '\0\0' > binary; ln -sf a link; chmod 600 mode; echo more >> z")
    a, binary, link, mode, z = turns.changes
    assert (a.added, a.removed, a.diff) == (1, 1, "@@ -1,1 +1,1 @@\n-old\n+new\n")
    assert (binary.diff, mode.diff) == ("", "")
    assert "-f\n" in link.diff
    assert z.diff == "@@ -1,1 +1,2 @@\n diff --git x\n+more\n"


def test_the_users_git_is_neither_touched_nor_obeyed(turns, from_git, workspace, tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    sh(f"""git init -q; echo '* filter=x diff=x merge=x' > .gitattributes; echo 1 | tee a b
        echo 'b !filter' >> .gitattributes; sleep 0.02; git add .; {COMMIT}
        printf '#!/bin/sh\ntouch {ran}\n' > ../spy; chmod +x ../spy
        cp ../spy .git/hooks/post-index-change
        for scope in --local --global; do
          for key in core.fsmonitor filter.x.clean filter.x.smudge diff.x.textconv diff.external; do
            git config $scope $key {tmp_path}/spy; done; done""")
    repository = contents(workspace / ".git")
    for name, value in {
        "GIT_DIR": workspace / ".git",
        "GIT_INDEX_FILE": workspace / ".git/index",
        "GIT_OBJECT_DIRECTORY": workspace / ".git/objects",
        "GIT_EXTERNAL_DIFF": tmp_path / "spy",
        "GIT_TRACE": ran,
    }.items():
        monkeypatch.setenv(name, str(value))
    assert turns.run("echo 2 | tee a b") == ["a", "b"]
    turns.undo()
    assert Path("a").read_text() == Path("b").read_text() == "1\n"
    assert contents(workspace / ".git") == repository
    assert not ran.exists()


ADD = f"sleep 0.02; git add -A; {COMMIT}"


@pytest.mark.parametrize(
    "setup",
    [
        rf"git config core.autocrlf true; printf 'a\r\nb\n' > f; {ADD}; git config core.autocrlf false",
        rf"echo '* text=auto' > .gitattributes; printf 'a\r\n' > f; {ADD}",
        f"git config filter.x.clean 'tr a b'; echo 'f filter=x' > .git/info/attributes; echo a > f; {ADD}",
        f"echo a > f; {ADD}; git update-index --assume-unchanged f; echo b > f",
        f"echo a > f; {ADD}; git update-index --skip-worktree f; echo b > f",
        f"echo a > f; touch -t 200101010000 f; {ADD}; echo b > f; touch -t 200101010000 f",
        f"echo a > f; chmod 600 f; {ADD}",
        f"echo a > f; {ADD}; git update-index --split-index",
        "echo a > f; git add -N f",
    ],
)
def test_the_bytes_on_disk_come_back_where_gits_blob_is_other(turns, from_git, setup):
    sh(f"git init -q; {setup}")
    before = contents(".")["f"]
    turns.run("rm f")
    turns.undo()
    assert contents(".")["f"] == before


def test_a_file_that_a_call_names_does_not_come_from_git(turns, from_git):
    sh("git init -q; git config filter.x.clean 'tr a b'; echo 'f filter=x' > .git/info/attributes")
    sh(f"echo a > f; {ADD}; rm .git/info/attributes")
    with turns.turn():
        turns.bash("echo c > f", file="f")
    turns.undo()
    assert Path("f").read_text() == "a\n"


@pytest.mark.parametrize("init", ["", "--object-format=sha256", "; git config index.version 4"])
def test_a_clean_tracked_file_is_not_copied_and_outlives_the_repository(turns, from_git, home, init):
    sh(f"git init -q {init}; mkdir d; for n in d/a d/ab e; do echo $n > $n; done; {ADD}; git gc -q")
    turns.run("true")
    assert [file.read_bytes() for file in home.glob("checkpoints/v2/running/*/copies")] == [b""]
    turns.run("rm -rf .git d", "git init -q; echo 2 > e")
    turns.undo()
    assert [Path(name).read_text() for name in ("d/a", "d/ab", "e")] == ["d/a\n", "d/ab\n", "e\n"]


@pytest.mark.parametrize("can_link", [True, False])
@pytest.mark.parametrize(
    "command",
    [
        "rm -rf .git d",
        "git reset -q --hard HEAD~3; git reflog expire --expire=now --all; git gc -q --prune=now",
    ],
)
def test_a_tracked_file_comes_back_though_its_command_deleted_the_blob_too(
    turns, from_git, monkeypatch, command, can_link
):
    def link(*_):
        raise OSError(errno.EXDEV, "Another file system")

    sh(f"""git init -q; touch first; {ADD}; mkdir d
        for n in 1 2; do echo $n > d/packed$n; {ADD}; git repack -dq; done; echo 3 > d/loose; {ADD}""")
    before = contents("d")
    if not can_link:
        monkeypatch.setattr(os, "link", link)
    turns.run(command)
    turns.undo()
    assert contents("d") == before


@pytest.mark.parametrize("option", ["--shared", "--no-local --filter=blob:none"])
def test_a_clones_files_outlive_its_git_folder(turns, from_git, option):
    sh(f"git init -q ../source; cd ../source; git config uploadpack.allowFilter true; echo 1 > a; {ADD}")
    sh(f"git clone -q {option} ../source .; sleep 0.02; touch .git/index")
    turns.run("rm -rf .git a")
    turns.undo()
    assert Path("a").read_text() == "1\n"


def test_many_packs_take_a_small_share_of_the_descriptors(turns, from_git, monkeypatch):
    sh(f"git init -q; mkdir d; for n in 1 2 3 4 5 6 7 8; do echo $n > d/$n; {ADD}; git repack -dq; done")
    monkeypatch.setattr(os, "sysconf", lambda _: 32)
    before = contents("d")
    turns.run("true")
    packs = {file.stat().st_ino for file in Path(".git/objects/pack").iterdir()}
    assert (
        sum(os.path.exists(each) and each.stat().st_ino in packs for each in Path("/dev/fd").iterdir()) == 4
    )
    turns.run("rm -rf .git d")
    turns.undo()
    assert contents("d") == before


def test_ignore_rules_agree_with_gits(workspace):
    sh(r"""git init -q; mkdir -p app/web; cd app/web; echo secret > ../../.git/info/exclude
        printf '*.log\n!keep.log\n/app/web/dist/\n/top\n**/web/gen\n[a-c]?.o\nx/**/y\nz/\n' > ../../.gitignore
        mkdir -p dist sub/x/1 x/1/2 w; printf '*\n!*.py\n' > sub/.gitignore
        printf 'x/**/y\nw/**\n' > .gitignore
        touch a.log keep.log dist/x top gen secret b1.o d1.o
        touch sub/a.py sub/b sub/x/1/c.py x/y x/1/2/y x/1/z z w/1""")
    root = workspace / "app/web"
    listed = subprocess.check_output(["git", "ls-files", "-oi", "--exclude-standard"], cwd=root, text=True)
    rules = IgnoreRules(root, set(map(str, root.rglob("*"))))
    files = [file for file in root.rglob("*") if file.is_file()]
    assert {str(f.relative_to(root)) for f in files if rules.ignored_part(str(f))} == set(listed.split())


@pytest.mark.parametrize(
    "rule",
    [
        "[z-a]",
        r"a\ ",
        "a ",
        "[[:digit:]]",
        "[![:alpha:]]",
        "[]-]",
        "[!]]",
        r"[\]]",
        "[[:odd:]]",
        "[a-]",
        "d[!a]a",
    ],
)
def test_an_unusual_ignore_rule_means_what_it_does_to_git(workspace, rule):
    sh("git init -q; mkdir d; touch ./{a,'a ',z,1,],-,d/a,other.log}")
    Path(".gitignore").write_text(f"{rule}\n*.log\n")
    listed = subprocess.check_output(["git", "ls-files", "-zoi", "--exclude-standard"], text=True)
    rules = IgnoreRules(workspace, ())
    files = [file for file in (*workspace.iterdir(), workspace / "d/a") if file.is_file()]
    ignored = {str(file.relative_to(workspace)) for file in files if rules.ignored_part(str(file))}
    assert ignored == set(listed.split("\0")[:-1])


def test_a_folder_that_its_repository_ignores_is_covered(turns, workspace, monkeypatch):
    sh("git init -q; echo '*' > .gitignore; mkdir scratch")
    monkeypatch.chdir(workspace / "scratch")
    assert len(turns.run("touch {1..250}.py")) == 250


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("echo .env > .gitignore; echo key > .env", ": > .gitignore"),
        ("echo .env > .gitignore; echo key > .env", "rm .gitignore; echo more >> .env"),
        ("echo d > .gitignore; mkdir d; echo x > d/f", ": > .gitignore; touch d/f"),
        ("mkdir d; echo '*' > d/.gitignore; echo x > d/f; sleep 0.02", "rm d/.gitignore"),
        ("git init -q; echo f > .git/info/exclude; echo x > f", ": > .git/info/exclude"),
        ("git init -q; echo f > .gitignore; echo x > f", "git add -f f"),
        ("truncate -s 65M big", "echo small > big"),
        ("echo small > big", "truncate -s 11M big"),
    ],
)
def test_a_file_that_was_not_saved_is_never_deleted(turns, workspace, setup, change):
    sh(setup)
    files = {path for path in contents(workspace) if ".git" not in path}
    turns.run(f"{change}; touch new")
    turns.undo()
    kept = {"new"} if "truncate" in setup else set()  # The large file's content cannot come back.
    assert {path for path in contents(workspace) if ".git" not in path} == files | kept


@pytest.mark.parametrize(
    "commands",
    [
        ["mv ../far ."],
        ["mv ../far a"],
        ["mkdir d; mv ../far d; sed -i.x s/x/y/ d/far; rm d/far.x"],
        ["cp -p ../far .; rm ../far"],
        ["cd ..; cat fa? > $OLDPWD/near; rm fa?"],
        ["mv ../far .", "cat far > near; rm far"],
        ["$move .; cat far > near; rm far"],
        ["mkdir d; $move d; echo more >> d/far"],
        ["mv data renamed"],
        ["cat dat?/big > copy; truncate -s 9 copy; rm -r data"],
        ["cat node_modules/f > copy", "rm -r node_modules"],
    ],
)
def test_the_only_copy_stays_unless_undo_is_forced(turns, workspace, monkeypatch, commands):
    monkeypatch.setenv("move", "mv ../far")  # So that the command does not name it.
    source = "data/big" if "data" in commands[0] else "node_modules/f" if "node" in commands[0] else "../far"
    sh("mkdir data node_modules; echo a > a")
    sh(f"echo PRECIOUS > {source}; truncate -s +11M data/big; sleep 0.02")
    turns.run(*commands, "touch z")
    assert turns.notices
    turns.undo()

    def copies():
        return [path for path, (_, held) in contents(workspace).items() if held and b"PRECIOUS" in held]

    assert copies()
    if "renamed" not in commands[0]:
        turns.undo("overwrite")
        assert not copies()


async def test_a_large_file_that_a_command_names_comes_back(server, workspace):
    sh("truncate -s 11M app.db")
    server.play(
        calls(call("bash", command="touch a")), calls(call("bash", command="rm app.db")), says("done")
    )
    await turn(mode="full")
    undo.apply(undo.plan_undo(workspace))
    assert os.path.getsize("app.db") == 11 << 20


def test_an_archive_stays_though_a_later_turn_removed_its_source(turns):
    sh("truncate -s 65M big")
    with turns.turn():
        turns.bash("head -c 9 big > archive")
        turns.bash("touch written", file="written")
    turns.run("rm big")
    assert turns.undo() == ()
    turns.undo()
    assert list(contents(".")) == ["archive"]


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        ("truncate -s 11M big", "big (over 10 MiB)"),
        ("mkdir -p node_modules/new", "node_modules (installed packages)"),
        ("touch dist/{1..250}", "dist (over 200 ignored files)"),
        ("echo 1 > ../far", "{parent}/far (outside the workspace)"),
        ("git init -q", ".git (version control's own files)"),
    ],
)
def test_what_is_not_covered_is_named_and_its_turn_counts(turns, change, notice):
    sh("mkdir dist node_modules; echo dist > .gitignore")
    turns.run("touch a")
    turns.run(change)
    assert turns.notices == [f"Undo does not cover {notice.format(parent=Path.cwd().parent)}."]
    assert turns.undo() == ()
    assert turns.undo() == (undo.Effect("a", "delete"),)


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_change_in_a_folder_that_was_then_locked_is_named(turns, monkeypatch):
    def lstat(path, real=os.lstat, **options):  # No mode keeps root out.
        if str(path).endswith("/d/f"):
            raise PermissionError(errno.EACCES, "Locked")
        return real(path, **options)

    sh("mkdir d; touch d/f")
    with turns.turn(), turns.call():
        sh("echo 1 > d/f")
        monkeypatch.setattr(os, "lstat", lstat)
    assert turns.notices == ["Undo does not cover d/f (unreadable)."]


def head():
    return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)[:7]


def test_a_commit_is_named_and_is_no_loss(turns):
    sh(f"git init -q; touch first; {ADD}")
    first = head()
    turns.run("touch a; git add a")
    turns.run(COMMIT)
    second = head()
    turns.run(f"touch b; {ADD}")
    assert turns.notices == [f"Undo does not cover .git (new commits after {id})." for id in (first, second)]
    assert turns.undo() == (undo.Effect("b", "delete"),)
    plan = undo.plan_undo(Path.cwd())
    assert (plan.effects, plan.uncovered) == ([], (undo.Conflict(".git", f"new commits after {first}"),))


@pytest.mark.parametrize(
    ("commands", "reason"),
    [
        (["git stash -q; git stash pop -q"], ""),
        (["git reset -q"], ""),
        (["git stash -q; git checkout -q HEAD~1", "git checkout -q main; git stash pop -q"], ""),
        (["git reflog expire --expire=now --all"], ""),
        (["git checkout -qb other"], "HEAD was main at {}"),
        (["git reset -q --soft HEAD~1", f"{COMMIT}2"], "HEAD was at {}"),
        ([f"{COMMIT}2 --amend"], "HEAD was at {}"),
    ],
)
def test_a_move_of_head_is_named_unless_it_ends_where_it_began(turns, commands, reason):
    sh(f"git init -qb main; git config user.name t; git config user.email t@example.com; touch a; {ADD}")
    sh(f"touch b; {ADD}; echo 1 > a")
    reason = reason.format(head())
    turns.run(*commands)
    assert turns.notices == ([f"Undo does not cover .git ({reason})."] if reason else [])
    assert len(history.list_checkpoints(Path.cwd())) == bool(reason)


@pytest.mark.parametrize(
    ("commands", "reason"),
    [
        (["git branch -D old; git tag -d v1"], "old was at {head}, v1 was at {head}"),
        (["git stash drop"], "a stash was at {stash}"),
        (["git tag v2", "git tag -d v2"], ""),
    ],
)
def test_a_deleted_reference_is_named_unless_the_turn_made_it(turns, commands, reason):
    sh(f"git init -q; git config user.name t; git config user.email t@example.com; touch a; {ADD}")
    sh("git branch old; git tag v1; git pack-refs --all; echo 1 > a; git stash -q")
    reason = reason.format(head=head(), stash=Path(".git/refs/stash").read_text()[:7])
    turns.run(*commands)
    assert turns.notices == ([f"Undo does not cover .git ({reason})."] if reason else [])


def test_a_repository_that_was_made_again_is_a_loss_even_with_its_old_inode(turns):
    sh(f"git init -q; touch a; {ADD}")
    turns.run("tar cf old.tar .git; mv .git ..; rm -rf ../.git/*; mv ../.git .; git init -q")
    turns.undo()
    assert turns.notices == ["Undo does not cover .git (version control's own files)."]
    assert os.path.exists("old.tar")


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_change_deep_among_packages_is_named_though_the_command_does_not_name_it(turns):
    sh("mkdir -p node_modules/a/{lib,__pycache__} node_modules/.vite; echo 1 > node_modules/a/lib/f")
    turns.run("cd node*; touch .vite/x a/__pycache__/x")
    assert not turns.notices
    for change in (
        "echo 2 > $(find -name f)",
        "cd node*; cd a; mkdir new",
        "cd node*; cd a; cd new; touch g",
        "rm -r node*; mkdir -p node_modules/a",
        "cd node*; cd a; touch f",
    ):
        turns.run(change)
    assert turns.notices == ["Undo does not cover node_modules (installed packages)."] * 5


def test_a_rebuild_is_no_loss_and_caches_go_unmentioned(turns):
    sh("mkdir dist; touch dist/{1..250}; echo dist > .gitignore")
    assert turns.run(
        "find dist -type f -delete; mkdir -p new/__pycache__; touch new/a new/__pycache__/a; mkfifo p"
    ) == ["new/a"]
    turns.undo()
    assert set(contents(".")) == {".gitignore", "dist", "p"}


def test_a_flood_of_new_files_leaves_this_turn_and_later_ones_undoable(turns, monkeypatch):
    monkeypatch.setattr(baseline, "MAX_COPIED_BYTES", 100_000)
    sh("mkdir src; echo 1 > src/a")
    turns.run("mkdir flood; touch flood/{1..50}; echo 2 > src/a")
    assert "too much to copy" in turns.notices[0]
    turns.close()
    turns.run("echo 3 > src/a")
    turns.undo()
    turns.undo()
    assert Path("src/a").read_text() == "1\n"


def test_an_interrupted_turn_saves_what_it_replaced_and_leaves_what_it_has_no_time_for(turns, monkeypatch):
    monkeypatch.setattr(recorder, "_HURRIED_SECONDS", 0)
    sh("echo 1 > a")
    with turns.turn(), turns.call():
        sh("echo 2 > a; echo 1 > new")
        turns._recorder.hurry()
    assert turns.notices == ["Undo does not cover new (not saved, since the turn was interrupted)."]
    turns.run("rm new")
    turns.undo()
    turns.undo()
    assert Path("a").read_text() == Path("new").read_text() == "1\n"


def test_closing_ends_the_reading_of_an_index_of_other_folders(from_git, workspace):
    sh(f"git init -q; mkdir a b here; touch a/f b/f; {ADD}")
    closed = recorder.Recorder(workspace / "here", lambda path: False)
    closed.closing.set()
    with closing(FileTree(workspace / "here")) as tree, pytest.raises(baseline.Closed):
        closed.baseline_for([tree])


def test_undo_and_merge_need_no_git(turns, from_git, workspace, monkeypatch):
    sh(f"git init -q; seq 5 > a; {ADD}")
    monkeypatch.setenv("PATH", str(workspace.parent))
    with turns.turn(), turns.call():
        Path("a").write_text("model\n2\n3\n4\n5\n")
    Path("a").write_text("model\n2\n3\n4\nuser\n")
    turns.undo()
    assert Path("a").read_text() == "1\n2\n3\n4\nuser\n"


def test_a_git_that_a_turn_planted_in_the_workspace_is_not_run(turns, from_git, workspace, monkeypatch):
    sh(f"git init -q; touch a; {ADD}; mkdir bin")
    sh(f"printf '#!/bin/sh\\ntouch {workspace}/ran' > bin/git; chmod +x bin/git")
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    assert turns.run("rm a") == ["a"]
    assert not Path("ran").exists()


def test_only_the_owner_can_enter_the_store(turns):
    turns.run("echo key > .env")
    assert stat.S_IMODE(checkpoints.stores_folder().stat().st_mode) == 0o700


def test_a_home_inside_the_workspace_is_left_out(turns, workspace, monkeypatch):
    monkeypatch.setenv("TOH_HOME", str(workspace / "state"))
    assert turns.run("touch state/log a") == ["a"]


def test_only_what_changed_is_stored_and_an_unchanged_secret_is_never_on_disk(turns, home):
    sh("echo SECRET > .env; echo same > b; echo old > a")
    turns.run("echo new > a; touch b; chmod 600 .env")
    turns.undo()
    assert not [file for file in home.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]
    turns.close()
    assert stored_content(home) == {b"old\n", b"new\n"}
    assert not list(home.glob("checkpoints/v2/running/*"))


def test_a_turn_that_ends_where_it_began_is_not_kept(turns, workspace):
    assert turns.run("touch a", "rm a") == []
    assert not list(checkpoints.store_of(workspace).iterdir())


def test_a_full_store_drops_old_turns_but_not_what_an_undo_replaced(turns, home, monkeypatch):
    turns.run("echo undone > b")
    turns.undo()
    monkeypatch.setattr(checkpoints, "MAX_STORE_BYTES", 100)
    turns.run("echo 1 > a")
    turns.run("echo 2 > a")
    turns.run("echo 3 > a")
    assert stored_content(home) == {b"undone\n", b"2\n", b"3\n"}


def test_checkpoints_and_unused_stores_expire(turns, workspace):
    turns.run("touch a")
    unused = checkpoints.store_of(workspace.parent)
    unused.mkdir()
    for path in (unused, *checkpoints.store_of(workspace).iterdir()):
        os.utime(path, (0, time.time() - checkpoints.KEPT_SECONDS - 60))
    turns.run("touch b")
    assert not unused.exists()
    assert [each.files for each in history.list_checkpoints(workspace)] == [["b"]]


def test_deleting_a_session_deletes_the_copies_that_no_fork_shares(turns, workspace, home):
    sh("echo private > a; echo shared > b")
    turns.run("rm b", session="doomed")
    turns.run("rm a", session="doomed")
    turns.undo()
    turns.run("echo other > c", session="other")
    history.forget_session(workspace, "doomed", shared={"1"})
    assert stored_content(home) == {b"shared\n", b"other\n"}
    history.forget_session(workspace, "fork", turns={"1"})
    assert stored_content(home) == {b"other\n"}


def test_damaged_content_is_never_written(turns, workspace):
    sh("echo 1 > a")
    turns.run("rm a")
    [pack] = checkpoints.store_of(workspace).glob("*.pack")
    pack.write_bytes(pack.read_bytes()[:-3])
    with pytest.raises(TohError, match="conflict in a"):
        turns.undo()


def test_copies_that_have_filled_the_disk_are_still_removed(turns, home, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    turns.run("echo 1 > a")
    monkeypatch.setattr(os, "pwrite", no_space)
    turns.close()
    assert not [*home.glob("checkpoints/v2/running/*")]
