import asyncio
import os
from pathlib import Path

import pytest
from support.agent import turn
from support.chat import call, calls, says
from support.tools import asking_permissions, git, make_files

from toh_cli.core.errors import TohError, ToolDenied
from toh_cli.core.events import ApprovalRequest, ApprovalResponse, Notice
from toh_cli.core.secrets import Redactor
from toh_cli.tools.permissions import Permissions, RuleInfo
from toh_cli.tools.permissions.rules import parse_rule, rules_file


def verdict(permissions, kind, subject, tool="tool"):
    try:
        return "ask" if permissions.check(ApprovalRequest("c", tool, kind, str(subject))) else "yes"
    except ToolDenied:
        return "no"


@pytest.mark.parametrize(
    ("kind", "subject", "verdicts"),
    [
        ("read", "a.py", "yes yes yes yes"),
        ("read", ".env.example", "yes yes yes yes"),
        ("read", ".git/HEAD", "yes yes yes yes"),
        ("read", ".env", "no ask ask yes"),
        ("read", "deploy/.ENV.Production", "no ask ask yes"),
        ("read", ".ssh/anything", "no ask ask yes"),
        ("read", "../project-two/a", "no ask ask yes"),
        ("edit", "a.py", "no ask yes yes"),
        ("edit", ".gitignore", "no ask yes yes"),
        ("edit", ".env", "no ask ask yes"),
        ("edit", ".git/hooks/pre-commit", "no ask ask yes"),
        ("edit", "sub/.GIT/config", "no ask ask yes"),
        ("edit", ".toh/config.toml", "no ask ask yes"),
        ("edit", "../a", "no ask ask yes"),
        ("command", "git status", "yes yes yes yes"),
        ("command", "make", "no ask ask yes"),
        ("fetch", "https://example.com", "no ask ask yes"),
        ("mcp", "{}", "no ask ask yes"),
    ],
)
def test_what_each_mode_allows(workspace, kind, subject, verdicts):
    subject = (workspace / subject).resolve() if kind in ("read", "edit") else subject
    modes = [asking_permissions(workspace, mode, []) for mode in ("read-only", "ask", "auto", "full")]
    assert [verdict(permissions, kind, subject) for permissions in modes] == verdicts.split()


@pytest.mark.parametrize(
    ("rule", "kind", "covered", "not_covered"),
    [
        ("edit", "edit", ["a", "b/.c"], ["../a", ".env", ".git/config"]),
        ("edit:src", "edit", ["src/a/b"], ["src2/a", "lib/src/a", "src/.env", "src/.git/config"]),
        ("write:src/*.py", "edit", ["src/a.py"], ["src/a/b.py", "src/a.c"]),
        ("edit:src/**", "edit", ["src/a", "src/a/b"], ["a"]),
        ("edit:*.toml", "edit", ["a/b.toml"], [".toh/config.toml", "credentials.toml", "../a.toml"]),
        ("edit:.git/hooks", "edit", [".git/hooks/x"], [".git/config"]),
        ("edit:../lib", "read", ["../lib/a"], ["../a"]),
        ("read:.env*", "read", [".env", "a/.env.local"], ["a.pem", "../.env"]),
        ("read:~", "read", ["../user/a"], ["../user/.ssh/id_test", "../user/.config/gh/hosts.yml"]),
        ("read:/", "read", ["../a"], ["../toh/config.toml"]),
        ("read:src", "edit", [], ["src/a"]),
    ],
)
def test_path_rules(workspace, rule, kind, covered, not_covered):
    permissions = asking_permissions(workspace, "ask", [rule])
    paths = (*covered, *not_covered)
    assert [p for p in paths if verdict(permissions, kind, (workspace / p).resolve()) == "yes"] == covered


@pytest.mark.parametrize(
    ("rule", "covered", "not_covered"),
    [
        ("a.test", ["https://a.test/x", "http://A.test"], ["https://a.test.b.test", "https://a.test@b.test"]),
        ("*.a.test", ["https://x.a.test"], ["https://b.test/.a.test", "https://b.test\\.a.test", "http://["]),
        (
            "https://a.test/docs",
            ["https://a.test/docs/x"],
            ["https://a.test/docs2", "https://a.test/docs/../x"],
        ),
        ("a.test:8000", ["http://a.test:8000/"], ["http://a.test:9000/"]),
    ],
)
def test_url_rules(rule, covered, not_covered):
    assert list(filter(parse_rule(f"web_fetch:{rule}").covers, covered + not_covered)) == covered


@pytest.mark.parametrize("rule", ["mcp:tracker", "mcp:tracker__list*", "mcp__tracker__list_issues"])
def test_mcp_rules(workspace, rule):
    permissions = asking_permissions(workspace, "ask", [rule])
    assert verdict(permissions, "mcp", "{}", "mcp__tracker__list_issues") == "yes"
    assert verdict(permissions, "mcp", "{}", "mcp__tracker2__list_issues") == "ask"


@pytest.mark.parametrize(
    "rule", ["", "pytest *", "Bash(ls)", "bash:", "bash:echo 'a", "bash:$(x)", "shell:ls", "env", "env:A=1"]
)
def test_a_bad_rule_is_a_usage_error(rule):
    with pytest.raises(TohError, match="The rule") as raised:
        parse_rule(rule)
    assert raised.value.reason == "USAGE"


async def test_read_only_refuses_whatever_the_rules_say_and_that_is_no_failure(open_tools):
    tools = open_tools("read-only", ["edit", "bash"])
    assert (await tools("write", path="a", content="")).status == "denied"
    assert (await tools("bash", command="touch a")).status == "denied"
    assert not tools.permissions.blocked


async def test_without_a_terminal_the_model_is_warned_and_denials_are_kept(open_tools):
    tools = open_tools("ask")
    assert "no terminal" in tools.permissions.describe()
    assert (await tools("bash", command="pytest -x")).status == "denied"
    assert [approval.rule for approval in tools.permissions.blocked] == ["bash:pytest *"]


async def test_a_refusal_carries_the_users_words(open_tools):
    tools = open_tools("ask", answer=lambda _: ApprovalResponse(allow=False, feedback="use make"))
    result = await tools("bash", command="touch a")
    assert (result.status, "use make" in result.output, tools.permissions.blocked) == ("denied", True, [])


async def test_a_link_is_judged_and_shown_by_where_it_leads(open_tools, workspace, tmp_path):
    (workspace / "docs").symlink_to(tmp_path / "user")
    (workspace / "dangling").symlink_to(tmp_path / "user/new.txt")
    tools = open_tools("auto", ["edit:docs", "edit:dangling"], answer=lambda _: ApprovalResponse(allow=False))
    for path in ("docs/new.txt", "dangling"):
        assert (await tools("write", path=path, content="x")).status == "denied"
    real = str((tmp_path / "user/new.txt").resolve())
    assert [(each.subject, each.why) for each in tools.asked] == [(real, "outside the workspace")] * 2
    assert not os.listdir(tmp_path / "user")


async def test_a_secret_stays_one_on_either_side_of_a_link(open_tools, workspace):
    make_files(workspace, {"a.pem": "hunter2", "config/dev": "hunter2"})
    (workspace / "notes").symlink_to("a.pem")
    (workspace / ".env").symlink_to("config/dev")
    for path in ("notes", ".env"):
        assert (await open_tools("ask")("read", path=path)).status == "denied"


async def test_a_failed_edit_does_not_quote_a_file_that_may_not_be_read(open_tools, workspace):
    (workspace / ".env").write_text("TOKEN=hunter2\n")
    for tools in (open_tools("auto"), open_tools("auto", answer=lambda _: ApprovalResponse(allow=False))):
        result = await tools("edit", path=".env", old_text="TOKEN=hunter3", new_text="x")
        assert (result.status, "hunter2" in result.output) == ("denied", False)


async def test_tohs_folder_is_secret_even_in_the_workspace_but_skills_can_be_read(
    open_tools, workspace, monkeypatch
):
    monkeypatch.setenv("TOH_HOME", str(workspace / "own"))
    monkeypatch.setattr("toh_cli.tools.search_results._SKIPPED_TIMEOUT", 30)  # For a busy machine.
    make_files(workspace, {"own/config.toml": "hunter2", "own/skills/a.md": "skill"})
    tools = open_tools("auto", ["edit"], readable=[workspace / "own/skills"])
    assert (await tools("read", path="own/skills/a.md")).status == "ok"
    assert (await tools("write", path="own/skills/a.md", content="x")).status == "denied"
    assert (await tools("read", path="own/config.toml")).status == "denied"
    assert (await tools("grep", pattern="hunter2")).output == "No matches."


async def test_a_projects_skills_folder_cannot_open_up_the_rest_of_the_disk(server, workspace, tmp_path):
    make_files(tmp_path, {"user/diary": "x", "project/.toh/config.toml": ""})
    (workspace / ".toh/skills").symlink_to(tmp_path / "user")
    server.play(calls(call("read", path="~/diary")), says("done"))
    assert (await turn(mode="ask")).end.tool_calls[0].status == "denied"


async def test_the_folder_behind_a_git_pointer_is_protected(open_tools, workspace):
    git(workspace, "init", "-q", "--separate-git-dir", "store")
    assert (await open_tools("auto")("write", path="store/hooks/x", content="x")).status == "denied"


async def test_always_is_remembered_for_this_workspace_alone(open_tools, workspace, tmp_path):
    tools = open_tools("ask", answer=lambda approval: ApprovalResponse(allow=True, rule=approval.rule))
    await asyncio.gather(tools("bash", command="echo a"), tools("bash", command="echo b"))
    assert len(tools.asked) == 1
    assert (await open_tools("ask")("bash", command="echo c")).status == "ok"
    assert (await open_tools("ask", root=tmp_path / "user")("bash", command="echo c")).status == "denied"
    assert not os.listdir(workspace)


@pytest.mark.parametrize("content", ['{"version": 2}', "{"])
def test_an_unreadable_rules_file_is_named_and_left_alone(workspace, content):
    rules_file().write_text(content)
    with pytest.raises(TohError, match=r"permissions\.json"):
        asking_permissions(workspace, "ask", [])
    assert rules_file().read_text() == content


async def test_questions_come_one_at_a_time_and_a_cancelled_one_makes_way(workspace):
    asked = asyncio.Queue()

    async def approve(request):
        asked.put_nowait(answer := asyncio.Future())
        return await answer

    permissions = Permissions(workspace, "ask", [], Redactor(), approve=approve)
    first, second = (
        asyncio.create_task(permissions.require(ApprovalRequest(name, "bash", "command", name), print))
        for name in ("one", "two")
    )
    await asked.get()
    assert asked.empty()
    first.cancel()
    (await asked.get()).set_result(ApprovalResponse(allow=True))
    await second
    assert first.cancelled()


@pytest.mark.parametrize(("save", "source"), [(True, "saved"), (False, "session")])
async def test_an_answers_rule_is_listed_and_can_be_removed(open_tools, workspace, save, source):
    tools = open_tools("ask", answer=lambda asked: ApprovalResponse(allow=True, rule=asked.rule, save=save))
    await tools("write", path="a", content="")
    assert tools.permissions.rules() == [RuleInfo("edit:a", "allow", source)]
    assert ["edit:a" in event.message for event in tools.events if isinstance(event, Notice)] == [True] * save
    assert len(asking_permissions(workspace, "ask").rules()) == save
    await tools.permissions.remove_rule("edit:a")
    assert tools.permissions.rules() == asking_permissions(workspace, "ask").rules() == []


@pytest.mark.parametrize(
    ("rule", "why"), [("edit", "settings file"), ("bash", "--deny"), ("read", "no rule")]
)
async def test_a_rule_that_cannot_be_removed_says_why(workspace, rule, why):
    permissions = Permissions(workspace, "ask", [], Redactor(), deny=["bash"])
    permissions.set_settings_rules(["edit"])
    with pytest.raises(TohError, match=why):
        await permissions.remove_rule(rule)


async def test_auto_is_offered_where_it_would_not_ask_and_an_answer_switches_to_it(open_tools):
    def answer(asked):
        return ApprovalResponse(allow=True, mode="auto" if asked.offers_auto else None)

    tools = open_tools("ask", answer=answer)
    for path in (".env", "a", "b"):
        await tools("write", path=path, content="")
    assert ([asked.offers_auto for asked in tools.asked], tools.permissions.mode) == ([False, True], "auto")


@pytest.mark.parametrize("folder", ["~", "/"])
def test_auto_asks_in_a_folder_that_holds_the_home(folder):
    permissions = asking_permissions(Path(folder).expanduser(), "auto")
    assert verdict(permissions, "edit", Path.home().resolve() / "a") == "ask"
    assert "mode: ask" in permissions.describe()
