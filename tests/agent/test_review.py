import json

import pytest
from support.agent import MODEL
from support.chat import call, calls, results, says
from support.chat_view import plain_chat, settled
from support.editor import editor_in_process
from support.tools import git, make_files
from support.waiting import until

import toh_cli
from toh_cli.tui.pickers import Checklist

SECRET = "hunter2-9f8e7d6c5b4a"


@pytest.fixture(autouse=True)
def repository(workspace, configure):
    configure("[chat]\ntitles = false\n")
    make_files(
        workspace, {"a.py": "one\ntwo\nthree\n", "gone.py": "x\n", "prod.env": f"DB_PASSWORD={SECRET}\n"}
    )
    for command in ("init -b main", "add .", "commit -m Start"):
        git(workspace, *command.split())


def finding(path="a.py", line=2, severity="high", title="Wrong", body="Fix it."):
    return {"path": path, "line": line, "severity": severity, "title": title, "body": body}


def finds(*findings):
    return says(json.dumps({"findings": findings}))


def sent(server):
    return str(server.posts[0].json["messages"][-1]["content"])


def test_nothing_to_review_needs_no_request(cli, server):
    assert "nothing to review" in cli("review").err
    assert cli("review", "--json", "--fail-on", "low").json["data"] == {"findings": []}
    assert not server.received


def test_the_model_gets_numbered_lines_of_every_change_but_no_secret(server, workspace):
    make_files(workspace, {"a.py": f"one\nTWO {SECRET}\nthree\n", "new.py": "NEW\n", "private/x": "DENIED"})
    make_files(workspace, {".env": "plain words\n", "prod.env": "other words\n"})
    server.play(finds())
    assert toh_cli.review(model=MODEL, deny=["read:private"]).data == {"findings": []}
    assert "2 +TWO [redacted]" in sent(server)
    assert "1 +NEW" in sent(server)
    assert not [text for text in (SECRET, "DENIED", "plain words", "other words") if text in sent(server)]


def test_what_is_only_staged_is_reviewed_since_a_commit_would_take_it(server, workspace):
    make_files(workspace, {"a.py": "one\ntwo\nthree\nFOUR\n", "new.py": "NEW\n", ".env": "plain words\n"})
    git(workspace, "add", ".")
    git(workspace, "restore", "--source=HEAD", ".")
    server.play(finds(*(found := [finding(line=4), finding("new.py", 1)])))
    assert toh_cli.review(model=MODEL).data == {"findings": found}
    assert [text in sent(server) for text in ("4 +FOUR", "1 +NEW", "plain words")] == [True, True, False]


def test_it_changes_nothing_whatever_the_settings_allow(server, workspace, configure):
    configure('mode = "full"\nallow = ["bash:touch *", "edit:*"]')
    make_files(workspace, {"a.py": "new\n"})
    server.play(calls(call("bash", command="touch x"), call("write", path="y", content="")), finds())
    assert toh_cli.review(model=MODEL).ok
    assert ["read-only" in result for result in results(server.posts[-1])] == [True, True]


@pytest.mark.parametrize(
    ("target", "shown"),
    [({"base": "main"}, ["FIRST", "DRAFT"]), ({"commit": "HEAD"}, ["FIRST"]), ({}, ["DRAFT"])],
)
def test_it_reviews_a_branch_or_a_commit(server, workspace, target, shown):
    git(workspace, "branch", "work")
    for branch, name in (("main", "LATER"), ("work", "FIRST")):
        git(workspace, "checkout", branch)
        make_files(workspace, {name: "text"})
        git(workspace, "add", ".")
        git(workspace, "commit", "-m", "More")
    make_files(workspace, {"DRAFT": "text"})
    server.play(finds())
    toh_cli.review(model=MODEL, **target)
    assert [name for name in ("FIRST", "LATER", "DRAFT") if name in sent(server)] == shown


def test_findings_are_ranked_and_cite_real_lines(cli, server, workspace):
    (workspace / "gone.py").unlink()
    real = [finding(f"{workspace}/a.py", 3, "low"), finding("gone.py", 1, "medium")]
    server.play(finds(*real, finding(line=4), finding("../toh/config.toml", 1)))
    ended = cli("review", "-m", MODEL, "--fail-on", "high", status=6)
    assert ended.out == "gone.py:1: medium: Wrong\n  Fix it.\na.py:3: low: Wrong\n  Fix it.\n"
    assert "do not exist: a.py:4" in str(server.posts[1].json["messages"][-1])
    assert "cites no real line: high, a.py:4" in ended.err


@pytest.mark.parametrize(("fail_on", "ok"), [("low", False), ("medium", False), ("high", True)])
def test_fail_on_counts_that_severity_and_above(server, workspace, fail_on, ok):
    make_files(workspace, {"b.py": ""})
    server.play(finds(finding(severity="medium")))
    result = toh_cli.review(model=MODEL, fail_on=fail_on)
    assert (result.ok, len(result.data["findings"])) == (ok, 1)


def test_an_unreadable_answer_fails_without_blaming_a_schema_of_the_users(server, workspace):
    (workspace / "new.py").write_text("x = 1\n")
    server.play(says("Looks fine."))
    error = toh_cli.review(model=MODEL).error
    assert (error.reason, error.hint) == ("SCHEMA_MISMATCH", "Review again, or choose a stronger model.")


def test_in_github_actions_a_finding_is_one_annotation(cli, server, workspace, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    make_files(workspace, {"b.py": ""})
    server.play(finds(finding(title="a, b: c", body="100%\n::add-mask::x\x1b[2J")))
    assert cli("review", "-m", MODEL).out == (
        "::error file=a.py,line=2,title=a%2C b%3A c::a.py:2: high: a, b: c%0A  100%25%0A  ::add-mask::x\n"
    )


def test_files_that_do_not_fit_are_named(cli, server, workspace):
    cli("models", "set", MODEL, "--context-window", "20000")
    make_files(workspace, {"a.py": "LONG\n" * 20_000, "small.py": "SMALL\n"})
    server.play(finds())
    assert "is to read a.py" in cli("review", "-m", MODEL).err
    assert ("SMALL" in sent(server), "LONG" in sent(server)) == (True, False)


@pytest.mark.parametrize("flag", ["--base", "--commit"])
def test_an_unknown_commit_is_named(cli, server, flag):
    assert "no commit or branch '--output=x'" in cli("review", f"{flag}=--output=x", status=2).err


async def test_in_the_chat_the_chosen_findings_become_the_next_prompt(server, workspace):
    make_files(workspace, {"b.py": ""})
    server.play(finds(finding(title="Serious"), finding(severity="low", title="Minor")))
    async with plain_chat(mode="ask") as chat:
        chat.submit("/review mind the locks")
        await until(lambda: isinstance(chat.view.dialog, Checklist))
        await chat.view.press("enter")
        await settled(chat)
        assert ("a.py:2: high: Serious" in chat.view.draft, "Minor" in chat.view.draft) == (True, False)
        assert not chat.agent.session.context
    assert "mind the locks" in sent(server)


def test_a_change_to_secret_files_alone_needs_no_request(cli, server, workspace):
    (workspace / "prod.env").write_text("DB_PASSWORD=another\n")
    assert all(text in cli("review").err for text in ("secret or denied: prod.env", "nothing to review"))
    assert not server.posts


async def test_in_an_editor_the_next_prompt_can_name_the_findings(server, workspace):
    (workspace / "a.py").write_text("one\n2\n")
    server.play(calls(call("read", path="a.py")), finds(finding()), says("Fixed."))
    async with editor_in_process() as editor:
        assert await editor.say("/review --base main the numbers") == "end_turn"
        assert editor.text().strip() == "**1. Wrong** (high, a.py:2)\n\nFix it."
        await editor.say("fix 1")
    assert all(text in sent(server) for text in ("the work since main", "the numbers"))
    assert "**1. Wrong**" in str(server.posts[-1].json)
