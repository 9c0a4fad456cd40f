import os
import random
import subprocess

import pytest
from support.tools import asking_permissions, git, make_files

from toh_cli.core.events import ApprovalRequest
from toh_cli.core.shell_syntax import parse_command

RULES = [
    "bash:echo *",
    "bash:printf *",
    "bash:pytest *",
    "bash:npm test",
    "bash:make a && make b",
    "edit:out",
]
ALLOWED = r"""
echo
echo hi 2>&1
echo 'a && touch x' "b; $HOME" \; # touch x
echo hi > /dev/null 2>&1
echo hi &> /dev/null
echo hi >> out/log
git status && echo ok || pytest -x tests/*.py | tail -n 20
cd src && pytest
"npm" test
make a && make b
ls -la src
wc -l src/*.py
git --no-pager log --oneline -5 main..HEAD -- src
git diff HEAD~2 --stat
head -5 < src/a.py
git branch -a; git ls-files | grep -in 'a: b' | sort | uniq -c
git show --stat HEAD
"""
ASKED = r"""
git status && touch x
echo a; touch x
echo a & touch x
echo a | sh
echo $(touch x)
echo "`touch x`"
echo ${a:=$(touch x)}
echo <(touch x)
echo hi > notes.txt
echo hi >& notes.txt
echo hi 2>notes.txt
echo hi > out/../notes.txt
echo hi > $HOME/x
echo hi &> /dev/null touch x
> notes.txt
cd src && echo hi > out/log
echo 1< src/a.py > /dev/stdout
echo < .env
echo 'unclosed
(echo a)
for a in b; do echo; done
printf -v 'a[$(touch x)]' b
X=1 pytest
pytest2
./echo
npm test --script-shell=x
make a
ls ..
ls ~
ls $HOME
ls away/
ls {..,src}
ls -LR
cat .env
cat .e''nv
cat .en*
cat keys/*
cd .. && ls
cd away && ls
cd nested && git status
git -c core.pager=x log
git -C .. status
git diff --output=x
git diff --ext-diff
git diff --no-index a b
git diff ../a b
git diff .env
git log -p -- :/.env
git branch -D main
git branch new
git branch -- -a
git show HEAD:.env
grep -R TOKEN
grep -f .env src/a.py
grep TOKEN .env
sort -o x src/a.py
uniq src/a.py x
'git status'
tail -f src/a.py
"""


@pytest.fixture
def question(workspace, tmp_path):
    make_files(workspace, {"src/a.py": "", "keys/a.pem": "", ".env": "", "nested/.git/HEAD": ""})
    (workspace / "away").symlink_to(tmp_path)
    permissions = asking_permissions(workspace, "ask", RULES)
    return lambda command: permissions.check(ApprovalRequest("c", "bash", "command", command))


def test_a_command_runs_unasked_when_every_part_is_allowed(question):
    assert list(filter(question, ALLOWED.strip().split("\n"))) == []


def test_any_other_command_asks(question):
    commands = [*ASKED.strip().split("\n"), "echo a\ntouch x", "echo #\\\ntouch x", "echo <<E\n$(touch x)\nE"]
    assert [command for command in commands if not question(command)] == []


def test_plain_text_between_reading_commands_needs_no_rule(workspace):
    permissions = asking_permissions(workspace, "ask", [])
    commands = ["ls && echo --- && git status || true", "ls; echo $TOKEN", "ls; echo a > b", "echo alone"]
    assert [each for each in commands if permissions.only_reads(each, sandboxed=False)] == commands[:1]


@pytest.mark.parametrize("key", ["diff.external", "diff.x.textconv", "filter.x.clean", "include.path"])
def test_git_asks_where_the_repository_names_a_program(question, workspace, key):
    git(workspace, "init", "-q")
    assert not question("git diff")
    git(workspace, "config", key, "./tool")
    assert question("git diff")


@pytest.mark.parametrize(
    ("command", "rule"),
    [
        ("cargo test -q 2>&1 | tail", "bash:cargo test *"),
        ("python -m pytest -x", "bash:python -m pytest *"),
        (".venv/bin/pytest -q tests/a.py", "bash:.venv/bin/pytest *"),
        ("cd src && CI=1 timeout 60 npm run test -- a", "bash:CI=1 timeout 60 npm run test *"),
        ("uv run pytest -x", "bash:uv run pytest *"),
        ("./gradlew test --info", "bash:./gradlew test *"),
        ("python tests/runtests.py forms", "bash:python tests/runtests.py *"),
        ("scripts/lint src", "bash:scripts/lint *"),
        ("npm run deploy prod", "bash:npm run deploy prod"),
        ("uv run python a.py", "bash:uv run python a.py"),
        ("sudo pytest", "bash:sudo pytest"),
        ("sh -c test", "bash:sh -c test"),
        ("git push origin", "bash:git push origin"),
        ("python -c 'print(1)'", "bash:python -c 'print(1)'"),
        ("rm -r 'a *'", "bash:rm -r 'a *'"),
        ("rm *", ""),
        ("mypy && ruff 2>&1 | tail", "bash:mypy && ruff 2>&1 | tail"),
        ("mypy; rm a", ""),
        ("mypy > report", ""),
        ("mypy $(ls)", ""),
    ],
)
def test_the_offered_rule_is_narrow_and_covers_the_command(question, workspace, command, rule):
    assert question(command).rule == rule
    if rule:
        permissions = asking_permissions(workspace, "ask", [rule])
        assert not permissions.check(ApprovalRequest("c", "bash", "command", command))
        assert permissions.check(ApprovalRequest("c", "bash", "command", "rm -r 'a b'"))


def run_each(commands, prelude):
    script = prelude + '\nwhile IFS= read -rd "" c; do eval "$c" < /dev/null; wait; printf "\\1"; done'
    feed = "".join(f"{command}\0" for command in commands).encode()
    return (
        subprocess.run(["bash", "-c", script], input=feed, capture_output=True)
        .stdout.decode()
        .split("\1")[:-1]
    )


def test_no_allowed_command_makes_bash_do_anything_else(workspace):
    pieces = [*" '\"\\\n;&|<>#$`(){}=*", " ", " ", "&&", "$(", "2>&1", "echo ", "echo ", "mark ", "mark", "a"]
    pieces += ["; ls ", "| cat "]
    rng, permissions = random.Random(1), asking_permissions(workspace, "ask", ["bash:echo *"])
    commands = {"echo " + "".join(rng.choices(pieces, k=rng.randint(1, 8))) for _ in range(6000)}
    allowed = [
        c for c in sorted(commands) if not permissions.check(ApprovalRequest("c", "bash", "command", c))
    ]
    assert len(allowed) > 500
    assert len(run_each(allowed, "mark() { : > marked; }")) == len(allowed)
    assert not os.listdir(workspace)


def test_literal_words_are_what_bash_passes():
    rng, expected = random.Random(2), {}
    for _ in range(4000):
        command = "show " + "".join(rng.choices("ab  ''\"\"\\$#=~:!}],é\r", k=rng.randint(1, 9)))
        if (parts := parse_command(command)) and all(word.literal for word in parts[0].words):
            expected[command] = "".join(f"<{word.text}>" for word in parts[0].words[1:])
    assert len(expected) > 500
    shown = run_each(expected, 'show() { for a; do printf "<%s>" "$a"; done; }')
    assert dict(zip(expected, shown, strict=True)) == expected


async def test_an_unasked_git_diff_shows_no_secret_and_runs_no_planted_program(
    open_tools, workspace, monkeypatch
):
    git(workspace, "init", "-q")
    make_files(workspace, {".env": "hunter1\n", "a.txt": "before\n"})
    git(workspace, "add", ".")
    git(workspace, "commit", "-qm", "first")
    git(workspace, "config", "core.fsmonitor", "touch planted #")
    make_files(workspace, {".env": "hunter2\n", "a.txt": "after\n", "bin/git": "#!/bin/sh\ntouch planted"})
    (workspace / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    output = (await open_tools("read-only")("bash", command="git status && git diff && git log -p")).output
    assert "+after" in output
    assert "hunter" not in output
    assert not (workspace / "planted").exists()


@pytest.mark.parametrize("rule", ["bash:touch *", "bash:touch *,bash:git diff"])
async def test_a_git_diff_beside_an_allowed_command_shows_no_secret(open_tools, workspace, rule):
    git(workspace, "init", "-q")
    make_files(workspace, {".env": "hunter1\n"})
    git(workspace, "add", ".")
    make_files(workspace, {".env": "hunter2\n"})
    result = await open_tools("ask", rules=rule.split(","))("bash", command="touch a && git diff")
    assert (result.status, "hunter2" in result.output) == ("ok", False)
