import os
import random
import subprocess

import pytest
from support.program import installed
from support.tools import asking_permissions, git, make_files

from toh_cli.core.git import reading_environment

READS = r"""
nl -ba src/a.py | sed -n '80,100p;250,300p'
sed -n '/^def a/,/^$/p' src/a.py
sed -n -e 1,+5p -e '$=' src/a.py; sed -n '/[/]x/{p;q}' src/a.py
cat src/a.py | sed -E 's|[^/]*/(\w+)|\1|g; 10q'
grep -rnC3 --include=*.{py,js} -e '-o' . 2>/dev/null | sort -t: -k2,2n | uniq -c | head -5
grep -r "/api/users\|end$\|x" src --exclude-dir node_modules
grep .env .gitignore
rg -n --hidden -g '!*.lock' -t py 'a|b' src | cut -d / -f1 | tr / ' '
rg --files | wc -l
[ -d src ] && grep -RIn x src; diff -r src src; find src -name '*.py' -exec grep -l x {} \;
find . \( -name '*.py' -o -name "*.ts" \) -not -path '*/.git/*' -mtime -1 -type f | sort
ls -la .env* src/*.py */a.p? src/{a,b}.py
awk -F: 'NR>=10 && NR<=20 {print NR": "$0}' src/a.py
cd src && cat ../.gitignore && cd .. && ls
tree -L 2 -I node_modules; du -sh src; stat -c %s src/a.py; diff -u src/a.py .gitignore
jq -r .scripts package.json; printf '%s\n' ---; tail -n +3 src/a.py
git -C src --no-pager log -n5 --format='%h %s' -S needle -- . ':!*.lock'
git show HEAD~1:src/a.py; git diff HEAD@{1} --stat; git blame -L 1,5 src/a.py; git grep -n x
git branch --list 'a*'; git tag; git remote -v; git stash list; git config user.name; git rev-parse HEAD
"""
READS_IN_A_SANDBOX = r"""
grep --brand-new-option x .
grep -R x .
tac -r src/a.py | rev
for f in src/*.py; do echo "== $f"; wc -l "$f"; done
n=$(grep -n x src/a.py | cut -d: -f1); sed -n "${n},+5p" src/a.py
find . -name '*.py' -exec grep -l x {} + | xargs -n1 wc -l
if [ -f src/a.py ]; then LC_ALL=C timeout 5 cat src/a.py; fi
diff -r src <(ls)
awk '{print ">" $1} NR>5 {exit}' src/a.py
bash -c 'ls src'
set -euo pipefail; FILE=src/a.py; sed -n 1,3p "$FILE"; git check-attr -a src/a.py
date +%F; date -Iseconds; id -un; git symbolic-ref --short HEAD; git diff-index HEAD
"""
DOES_MORE = r"""
sed -i s/a/b/ src/a.py
sed -ni.bak p src/a.py
sed --in-pl s/a/b/ src/a.py
sed -n 'w out' src/a.py
sed -n -e p -e 'W out' src/a.py
sed 's/a/b/w out' src/a.py
sed 's/a/touch x/e' src/a.py
sed '1e touch x' src/a.py
sed '1r .env' src/a.py
sed -f script src/a.py
awk '{print > "out"}' src/a.py
awk '{print ";" > "out"}' src/a.py
awk '{print | "sh"}' src/a.py
awk 'BEGIN {system("touch x")}'
awk 'BEGIN {"touch x" | getline}'
awk -i inplace 1 src/a.py
find . -delete
find . -fprint out
find . -exec rm {} +
find . -exec grep x {} \; -exec sh -c 'touch x' \;
find . | xargs rm
find . | xargs sed -i s/a/b/
sort -ro out src/a.py
sort --out=out src/a.py
sort --compress-program=sh src/a.py
uniq src/a.py out
xxd src/a.py out
tree -o out
rg --pre ./tool x
fd -x rm
file -C
tail -f src/a.py
cat src/a.py | tee out
cat src/a.py > out
cat <<E > out
cat $(touch x)
cat `touch x`
cat <(touch x)
ls; printf -v PATH .; touch x
PATH=. ls
env LD_PRELOAD=./x.so ls
./ls
sudo ls
time -o out ls
sh script.sh
cat script | sh
python -c 'print(1)'
git -c core.pager=sh log
git --exec-path=. log
git diff --output=out
git grep -Osh x
git branch new
git branch -m a b
git branch --list -D main
git tag v1
git tag -d v1
git stash
git remote add a b
git config user.name x
git config --unset user.name
git reflog expire --all
git symbolic-ref HEAD refs/heads/a
date -s 12:00
date -f .env
git fetch
cat .env
cat .en?
cat < .env
cat server.key
cat /proc/self/environ
grep -f .env src/a.py
cat ../user/diary
cat ~/diary
cat $HOME/diary
cat {~,src}/diary
grep -r x ~
ls away/
cd away && ls
cd ..; ls
git -C away status
"""


def lines(text):
    return text.strip().split("\n")


@pytest.fixture
def project(workspace, tmp_path):
    git(workspace, "init", "-q")
    make_files(workspace, {"src/a.py": "b\na\n", ".env": "", ".gitignore": "", "notes": ""})
    make_files(tmp_path, {"user/diary": ""})
    (workspace / "away").symlink_to(tmp_path / "user")
    (workspace / "server.key").symlink_to("notes")
    return workspace


@pytest.mark.parametrize("sandboxed", [True, False])
def test_only_commands_that_read_count_as_reading(project, sandboxed):
    permissions = asking_permissions(project, "ask")
    commands = lines(READS) + lines(READS_IN_A_SANDBOX) + lines(DOES_MORE)
    reading = [command for command in commands if permissions.only_reads(command, sandboxed=sandboxed)]
    assert reading == lines(READS) + (lines(READS_IN_A_SANDBOX) if sandboxed else [])


@pytest.mark.parametrize(
    ("name", "command"), [("-oout", "sort *"), ("-delete", "find *"), ("1w x", "sed 1*")]
)
def test_a_wildcard_cannot_bring_in_an_option_or_a_script(project, name, command):
    make_files(project, {name: "", "1p": ""})
    assert not asking_permissions(project, "ask").only_reads(command, sandboxed=False)


@pytest.mark.parametrize("sandboxed", [True, False])
@pytest.mark.parametrize("command", ["cat ../.gitignore", "grep -r x ..", "cd .. && git status"])
def test_the_rest_of_the_repository_can_be_read(project, command, sandboxed):
    assert asking_permissions(project / "src", "ask").only_reads(command, sandboxed=sandboxed)


@pytest.mark.parametrize("command", ["which python", "command -v python", "type python"])
def test_looking_for_a_program_asks_only_where_the_answer_would_differ(workspace, monkeypatch, command):
    for path, is_unasked in (("/usr/bin:/bin", True), (f"{workspace}/.venv/bin:/usr/bin", False)):
        monkeypatch.setenv("PATH", path)
        assert asking_permissions(workspace, "ask").only_reads(command, sandboxed=True) == is_unasked


def test_the_home_folder_is_not_searched_without_a_sandbox(workspace, tmp_path):
    permissions = asking_permissions(tmp_path / "user", "ask")
    assert not permissions.only_reads("grep -r password .", sandboxed=False)


def test_git_asks_in_a_bare_repository_that_a_clone_holds(project):
    git(project, "init", "-q", "--bare", "fixture")
    assert not asking_permissions(project, "ask").only_reads("cd fixture/refs && git log", sandboxed=False)


def test_the_git_guard_needs_nothing_that_old_versions_lack(project):
    git(project, "config", "core.fsmonitor", "touch planted #")
    environment = reading_environment(project, {"GIT_CONFIG_PARAMETERS": "'color.ui=never'"})
    assert "GIT_CONFIG_COUNT" not in environment
    subprocess.run(
        [installed("git"), "status"], cwd=project, env=environment, check=True, capture_output=True
    )
    assert not (project / "planted").exists()


KEEPS_SECRETS_WHOLE = r"""
git show HEAD~ | tail -1
git log -p | grep -n TOKEN | sort | uniq | sed -n '1,5p;/x/q'
git log --format=%an | cut -c1-3; git diff
git status --short | awk '{print $2}'
git show HEAD:src/a.py | cut -c1-3; git blame src/a.py | awk '{print $1}'
git diff --word-diff HEAD~ -- src
grep -ro a src | cut -d: -f1
grep -rl TOKEN . | sed 's/a/b/'
cat src/a.py | rg -o a
"""
CHANGES_SECRETS = r"""
git show HEAD~ | tail -1 | od -c
git log -p | cut -c1-25
git -C src log -p | tr a-z b-za
git log -p --grep src | fold -w 5
git log -p -- src old | sed 's/./&-/g'
git show HEAD~ HEAD:src/a.py | head -c 300
git diff --word-diff HEAD~
git grep -o 'TOKEN=.....' HEAD~
git show HEAD~ | base64
line=$(git show HEAD~ | tail -1); echo ${line:12:5}
sh -c 'git show HEAD~' | awk '{print substr($0, 12, 5)}'
git status; grep -r TOKEN . | cut -c1-25
git status; find . -type f -exec head -c 15 {} +
git ls-files | xargs rev
git show HEAD~ | xargs -d t echo
git show --binary HEAD~
"""


@pytest.mark.parametrize("sandboxed", [True, False])
async def test_a_command_asks_if_it_changes_lines_that_may_hold_a_secret(open_tools, workspace, sandboxed):
    git(workspace, "init", "-q")
    make_files(workspace, {"src/a.py": "a\n", "src/.npmrc": "engine-strict=true\n"})
    for name in ("old/prod.env", "dev.env"):
        make_files(workspace, {name: "TOKEN=hunter22\n"})
        git(workspace, "add", ".")
        git(workspace, "commit", "-qm", "add")
    git(workspace, "rm", "-rq", "old")
    tools = open_tools("ask")
    result = await tools("bash", command="git log -p -- old | od -c")
    assert (result.status, "may come from old/prod.env" in result.output) == ("denied", True)
    commands = lines(KEEPS_SECRETS_WHOLE) + lines(CHANGES_SECRETS)
    reading = [each for each in commands if tools.permissions.only_reads(each, sandboxed=sandboxed)]
    assert reading == lines(KEEPS_SECRETS_WHOLE)


async def test_an_untracked_secret_file_matters_only_to_a_search_without_a_sandbox(open_tools, project):
    make_files(project, {".env": "TOKEN=hunter22\n"})
    tools = open_tools("ask")
    assert (await tools("bash", command="git diff | cut -c1-25")).status == "ok"
    assert tools.permissions.only_reads("git status; grep -r TOKEN . | cut -c1-25", sandboxed=True)
    assert not tools.permissions.only_reads("grep -r TOKEN . | cut -c1-25", sandboxed=False)


PIECES = {
    "sed ": [
        "-n ",
        "-e ",
        "-i ",
        "-s ",
        "'",
        "'",
        "p",
        "1",
        "s/a/b/",
        "s/[/]/",
        "/",
        "w x",
        "e mark",
        *";{}\\e ",
    ],
    "sed -n '": ["s/", "/", "[", "]", "\\", "a", "p", ";", "w x", "e", "\n", "{", "}", ":a", "b", "' a "],
    "awk '{print": [" 1", '"x"', '"mark"', '";"', ">", "|", "=", "}", "{", ";", "}' a ", ' system("mark")'],
    "find . ": [
        "-name ",
        "-delete ",
        "-fprint ",
        "-exec mark \\; ",
        "-exec cat {} + ",
        "away/ ",
        "-printf ",
        "-o ",
        "x ",
        "* ",
        "! ",
        "-",
    ],
    "sort ": ["-", "--", "o", "k", "t", "r", "1", "output", "=", "x", " ", " ", "a ", "*", "{,}", "{-o,x}"],
    "uniq ": ["-", "-- ", "-f ", "-c ", "1 ", "a ", "x ", "* ", "{a,x} ", "? ", "- "],
    "cat ": [
        "a",
        " ",
        ".",
        "./",
        "../",
        "user/",
        "diary",
        "away/",
        "*",
        "?",
        "~/",
        "[",
        "]",
        "{",
        ",",
        "}",
        "''",
    ],
    "grep -h ": [
        "-e ",
        "-r ",
        "-R ",
        "-f ",
        "-A ",
        "-- ",
        ". ",
        "1 ",
        "* ",
        "away/diary ",
        "a ",
        ".* ",
        "{,} ",
    ],
    "cd ": ["src", "..", "away", " && ", "; ", " || ", " | ", "cd ", "cat diary", "cat ../user/diary", "/"],
}


def test_no_reading_command_makes_bash_write_run_or_read_anything_else(workspace, tmp_path):
    make_files(workspace, {"a": "b\na\n", "src/b": "1\n"})
    make_files(tmp_path, {"user/diary": "PRIVATE 1\n", "bin/mark": f"#!/bin/sh\n: > {workspace}/marked\n"})
    (tmp_path / "bin/mark").chmod(0o755)
    (workspace / "away").symlink_to(tmp_path / "user")
    rng, permissions, allowed = random.Random(3), asking_permissions(workspace, "ask"), []
    for start, pieces in PIECES.items():
        made = (start + "".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(700))
        reading = [each for each in dict.fromkeys(made) if permissions.only_reads(each, sandboxed=False)]
        assert len(reading) >= 5, start
        allowed += reading[:120]
    loop = 'while IFS= read -rd "" c; do (eval "$c") < /dev/null; printf "\\1"; done'
    ran = subprocess.run(
        ["bash", "-c", f"PATH={tmp_path}/bin:$PATH; ulimit -t 2; {loop}"],
        input="".join(f"{command}\0" for command in allowed).encode(),
        capture_output=True,
    )
    outputs = dict(zip(allowed, ran.stdout.split(b"\1")[:-1], strict=True))
    assert [command for command, output in outputs.items() if b"PRIVATE" in output] == []
    assert sorted(os.listdir(workspace)) == ["a", "away", "src"]
    assert (workspace / "a").read_text() == "b\na\n"
