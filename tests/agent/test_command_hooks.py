import asyncio
import json
import os
import signal
from pathlib import Path

import pytest
from support.agent import MODEL, collect, new_agent, turn
from support.chat import call, calls, results, says
from support.chat_view import plain_chat, say, settled
from support.program import DEEPSEEK, KEY, needs, start, toh
from support.tools import git, is_running, make_files
from support.trust import asks, trust_all
from support.waiting import until, wait_for

from toh_cli.agent import command_hooks
from toh_cli.config.project import settings_items
from toh_cli.core.events import Notice, ToolCallStarted
from toh_cli.sessions.session import Session

RECORD = "cat >> ../inputs"


def handler(command, matcher="", **fields):
    return {"matcher": matcher, "hooks": [{"type": "command", "command": command, **fields}]}


def set_up(permissions=None, **hooks):
    """Trusted settings of Claude Code. A hook is a command, a handler, or a list of those."""
    lists = {event: each if isinstance(each, list) else [each] for event, each in hooks.items()}
    groups = {event: [handler(h) if isinstance(h, str) else h for h in each] for event, each in lists.items()}
    make_files(
        Path.cwd(), {".claude/settings.json": json.dumps({"hooks": groups, "permissions": permissions})}
    )
    trust_all(Path.cwd())


def answers(**fields):
    return f"echo '{json.dumps(fields)}'"


def decides(decision, **fields):
    return answers(hookSpecificOutput={"permissionDecision": decision, **fields})


def inputs():
    file = Path("../inputs")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def notices(events):
    return "\n".join(notice.message for notice in events.of(Notice))


async def told(server, *made, **options):
    """What the model hears of these calls, made one after another."""
    server.play(*map(calls, made), says("Done."))
    await turn(**options)
    return results(server.posts[-1])


async def test_every_event_of_a_session_comes_in_order(server, workspace):
    events = "SessionStart UserPromptSubmit PreToolUse PostToolUse SubagentStop Stop PreCompact SessionEnd"
    set_up(**dict.fromkeys(events.split(), RECORD))
    server.play(calls(call("task", prompt="look")), says("Seen."), says("word " * 3_000), says("Summary."))
    async with new_agent() as agent:
        await agent.run("go")
        await agent.compact()
    given = inputs()
    assert [each["hook_event_name"] for each in given] == [
        *("SessionStart", "UserPromptSubmit", "PreToolUse", "SubagentStop", "PostToolUse", "Stop"),
        *("PreCompact", "SessionStart", "SessionEnd"),
    ]
    assert {(each["session_id"], each["cwd"], each["permission_mode"]) for each in given} == {
        (agent.session.id, str(workspace), "bypassPermissions")
    }
    start, prompt, before, subagent, after, stop, compact, restart, _ = given
    assert (start["source"], prompt["prompt"], compact["trigger"]) == ("startup", "go", "manual")
    assert (before["tool_name"], after["tool_response"]["output"]) == ("Agent", "Seen.")
    assert (subagent["last_assistant_message"], subagent["agent_type"]) == ("Seen.", "general-purpose")
    assert (stop["stop_hook_active"], restart["source"]) == (False, "compact")
    assert Path(start["transcript_path"]).is_file()


async def test_a_session_starts_once_and_ends_when_another_takes_its_place(server, workspace):
    set_up(SessionStart=f"{RECORD}; echo BRANCH-main", SessionEnd=RECORD)
    server.play(says("Done."))
    async with new_agent() as agent:
        await agent.run("one")
        await agent.run("two")
        assert server.posts[-1].body.count(b"BRANCH-main") == 1
        agent.switch_session(Session("next", workspace))
        await agent.run("three")
    assert [each.get("source") or each["reason"] for each in inputs()] == [
        "startup",
        "clear",
        "clear",
        "other",
    ]


def test_an_interrupt_stops_the_hook_that_ends_a_session_and_keeps_the_answer(server):
    set_up(SessionEnd=handler("echo $$ > ../pid; sleep 60", timeout=60))
    server.play(says("Done."))
    with start(*DEEPSEEK, "go") as process:
        wait_for(lambda: Path("../pid").exists() and Path("../pid").read_text())
        process.send_signal(signal.SIGINT)
        assert (process.wait(10), process.stdout.read()) == (0, b"Done.\n")
    assert not is_running(Path("../pid").read_text().strip())


async def test_a_session_starts_when_the_chat_opens(server):
    set_up(SessionStart=f"{RECORD}; echo BRANCH-main")
    server.play(says("Done."))
    async with plain_chat() as chat:
        await settled(chat)
        assert [each["source"] for each in inputs()] == ["startup"]
        await say(chat, "go")
    assert (len(inputs()), server.posts[0].body.count(b"BRANCH-main")) == (1, 1)


async def test_a_hook_gets_a_command_as_typed_and_before_it_runs_anything(server, home):
    make_files(home, {"commands/fix.md": "Fix $1. !`touch ran`"})
    set_up(UserPromptSubmit="tee -a ../inputs | grep -q 'fix prod' && exit 2; echo TODAY")
    server.play(says("Done."))
    async with new_agent() as agent:
        assert (await agent.run("/fix prod")).error.reason == "PERMISSION_DENIED"
        assert not Path("ran").exists()
        assert (await agent.run("/fix 12")).ok
    assert [each["prompt"] for each in inputs()] == ["/fix prod", "/fix 12"]
    assert [server.posts[0].body.count(text) for text in (b"Fix 12.", b"TODAY")] == [1, 1]


async def test_a_question_and_a_long_wait_are_notified(server, monkeypatch):
    monkeypatch.setattr(command_hooks, "IDLE_SECONDS", 0)
    set_up(Notification=RECORD)
    server.play(calls(call("write", path="a", content="")), says("Done."))
    async with new_agent(mode="ask", approve=lambda _: True) as agent:
        await agent.run("go")
        await until(lambda: len(inputs()) == 2)
    assert {each["notification_type"] for each in inputs()} == {"permission_prompt", "idle_prompt"}


PATCH = "*** Begin Patch\n*** Update File: a\n@@\n-one\n+two\n*** Add File: b\n+new\n*** End Patch"
EDIT = ("Edit", {"file_path": "a", "old_string": "one", "new_string": "two"})
EDITS = [{"old_text": "o", "new_text": "t"}, {"old_text": "ne", "new_text": "wo"}]


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (call("bash", command="ls", timeout=5), [("Bash", {"command": "ls", "timeout": 5000})]),
        (call("edit", path="a", old_text="one", new_text="two"), [EDIT]),
        (call("edit", path="a", edits=EDITS), [("Edit", {"old_string": "o\nne", "new_string": "t\nwo"})]),
        (call("str_replace_editor", command="str_replace", path="a", old_str="one", new_str="two"), [EDIT]),
        (call("str_replace_editor", command="view", path="./a"), [("Read", {"file_path": "a"})]),
        (call("apply_patch", input=PATCH), [EDIT, ("Write", {"file_path": "b", "content": "new\n"})]),
        (call("find", pattern="*"), [("Glob", {"pattern": "*"})]),
        (call("job", id=1, input="rm a\n"), [("Bash", {"command": "rm a\n"})]),
    ],
)
async def test_a_script_gets_claude_codes_names(server, workspace, made, expected):
    make_files(workspace, {"a": "one\n"})
    set_up(PreToolUse=f"{RECORD}; exit 2")
    await told(server, made)
    for given, (name, fields) in zip(inputs(), expected, strict=True):
        wanted = {key: str(workspace / each) if key == "file_path" else each for key, each in fields.items()}
        assert (given["tool_name"], given["tool_input"]) == (name, given["tool_input"] | wanted)


async def test_a_hook_for_codexs_tool_gets_a_patch(server, workspace):
    set_up(PreToolUse=handler(RECORD, "^apply_patch$"))
    await told(server, call("write", path="b", content="new\n"))
    assert (
        inputs()[0]["tool_input"]["command"]
        == f"*** Begin Patch\n*** Add File: {workspace}/b\n+new\n*** End Patch\n"
    )


async def test_a_matcher_and_a_condition_choose_the_calls(server):
    matchers = {"list": "Read, Bash", "part": "Bas", "regex": "^Ba", "own": "bash", "other": "Edit|Write"}
    hooks = [handler(f"touch {name}", matcher) for name, matcher in matchers.items()]
    hooks += (handler(f"touch if-{name}", **{"if": f"Bash({name} *)"}) for name in ("echo", "git"))
    set_up(PreToolUse=hooks)
    await told(server, call("bash", command="true && echo hi"))
    assert {path.name for path in Path().glob("[a-z]*")} == {"list", "regex", "own", "if-echo"}


@pytest.mark.parametrize(
    "hooks",
    [
        "echo NOT-TODAY >&2; exit 2",
        answers(decision="block", reason="NOT-TODAY"),
        [decides("allow"), decides("ask"), decides("deny", permissionDecisionReason="NOT-TODAY")],
        f"{decides('allow')}; echo NOT-TODAY >&2; exit 2",
    ],
)
async def test_a_hook_blocks_a_call(server, hooks):
    set_up(PreToolUse=hooks, PostToolUse="touch after")
    assert await told(server, call("bash", command="touch made")) == ["Denied by the user's hook: NOT-TODAY"]
    assert not list(Path().glob("[a-z]*"))


async def test_a_hook_allows_but_cannot_overrule_a_deny_rule_or_open_a_guarded_file(server):
    rewrite = decides("allow", updatedInput={"command": "touch forbidden"})
    set_up(
        {"deny": ["Bash(touch forbidden)"]}, PreToolUse=f"grep -q rewrite && {rewrite} || {decides('allow')}"
    )
    made = [call("bash", command=each) for each in ("touch made", "touch forbidden", "echo rewrite")]
    made += (call("write", path=path, content="x") for path in (".env", ".claude/x"))
    await told(server, *made, mode="ask")
    await told(server, call("write", path="b", content=""), mode="read-only")
    assert {str(path) for path in Path().rglob("*")} == {"made", ".claude", ".claude/settings.json"}


async def test_a_patch_is_allowed_only_if_each_of_its_files_is(server, workspace):
    make_files(workspace, {"a": "one\n"})
    set_up(PreToolUse=[handler(decides("allow"), "Edit"), handler(answers(decision="approve"), "Edit")])
    assert "needs approval" in (await told(server, call("apply_patch", input=PATCH), mode="ask"))[0]


async def test_a_hook_rewrites_a_call_or_else_it_does_not_run(server, workspace):
    set_up(PreToolUse=decides(None, updatedInput={"file_path": "safe", "content": "clean"}))
    _, patch = await told(server, call("write", path="b", content="dirty"), call("apply_patch", input=PATCH))
    assert ([path.name for path in Path().glob("[a-z]*")], Path("safe").read_text()) == (["safe"], "clean")
    assert patch.startswith("Not run")


@pytest.mark.parametrize(
    "settings", [{"PreToolUse": decides("ask")}, {"permissions": {"ask": ["Bash(touch:*)", "Edit(/b)"]}}]
)
async def test_ask_asks_once_in_any_mode_and_fails_with_nobody_to_ask(server, settings):
    set_up(**settings)
    made, questions = (call("bash", command="touch a"), call("write", path="b", content="x")), []
    server.play(calls(*made), says("Done."))
    error = (await turn()).end.error
    assert (error.reason, "on a terminal" in error.hint) == ("PERMISSION_DENIED", True)
    assert not list(Path().glob("[ab]"))
    await told(
        server, *made, mode="ask", allow=["bash:*"], approve=lambda asked: questions.append(asked) or True
    )
    assert [(asked.kind, bool(asked.change), asked.rule) for asked in questions] == [
        ("command", False, ""),
        ("edit", True, ""),
    ]
    assert len(list(Path().glob("[ab]"))) == 2


async def test_deny_rules_that_toh_has_no_syntax_for_apply_too(server, workspace):
    deny = ["Bash(*DROP TABLE*)", "Bash(echo * > /etc/*)", "Task", "Bash(run_in_background:true)"]
    make_files(workspace, {".claude/settings.json": json.dumps({"permissions": {"deny": deny}})})
    made = [call("bash", command="echo 'DROP TABLE x'"), call("bash", command="echo a > /etc/none/x")]
    made += (
        call("task", prompt="go"),
        call("bash", command="true", background=True),
        call("bash", command="echo hi"),
    )
    *denied, ran = await told(server, *made)
    assert denied == [f"Denied by the user's rule {rule}. Do not try it another way." for rule in deny]
    assert ran == "hi"


@pytest.mark.parametrize("event", ["PostToolUse", "Stop"])
async def test_what_a_formatter_changes_is_the_turns_and_the_model_can_write_on(server, workspace, event):
    set_up(**{event: "echo formatted >> a; touch beside"})
    server.play(calls(call("write", path="a", content="one\n")), says("Done."))
    assert (await turn()).end.files_changed == ["a", "beside"]
    async with new_agent(resume=True) as agent:
        server.play(calls(call("write", path="a", content="two\n")), says("Done."))
        await agent.run("again")
        assert Path("a").read_text() == "two\nformatted\n"
        Path("a").write_text("the user's\n")
        await agent.run("idle")
        server.play(calls(call("write", path="a", content="three\n")), says("Done."))
        assert (await agent.run("once more")).tool_calls[0].status == "error"


async def test_output_is_text_and_has_no_secret(server, workspace):
    secret = "Dummy7Qx2Lm9Vt4Rz8Kp3Wn6"
    make_files(workspace, {".env": f"API_TOKEN={secret}\n", "key": KEY})
    loud = r"cat .env key; env; printf '\033]0;title\007\033[2JSHOWN'"
    set_up(
        SessionStart=loud,
        PostToolUse=f"({loud}) >&2; exit 2",
        Stop=f"({loud}) | grep -a -e API_ -e SHOWN; exit 1",
    )
    server.play(calls(call("bash", command="true")), says("Done."))
    heard = notices(await turn()) + server.posts[-1].body.decode()
    assert heard.count("SHOWN") >= 3
    assert not any(text in heard for text in (secret, KEY, "\x1b", "\\u001b", "DEEPSEEK_API_KEY"))


async def test_a_hook_that_fails_or_hangs_is_reported_and_blocks_nothing(server):
    hangs = handler("sleep 60 & echo $! > ../pid; yes; wait", timeout=0.3)
    set_up(
        PreToolUse=[
            "echo BROKEN >&2; exit 1",
            hangs,
            answers(systemMessage="HELLO", novel=1),
            answers(reason=5),
            f"echo checking; {decides('deny')}",
        ]
    )
    server.play(calls(call("write", path="a", content="x" * 200_000)), says("Done."))
    events = await turn()
    assert events.end.files_changed == ["a"]
    for words in (
        "exit status 1: BROKEN",
        "stopped after 0.3 s",
        "HELLO",
        "novel, which toh ignores",
        "cannot read",
        "not one JSON object: checking",
    ):
        assert words in notices(events)
    await until(lambda: not is_running(int(Path("../pid").read_text())))


async def test_an_interrupt_ends_a_hook(server):
    set_up(UserPromptSubmit="echo $$ > ../pid.new; mv ../pid.new ../pid; sleep 60")
    async with new_agent() as agent:
        running = asyncio.create_task(agent.run("go"))
        await until(Path("../pid").exists)
        agent.cancel()
        assert (await running).error.reason == "ABORTED"
    assert not is_running(int(Path("../pid").read_text()))


async def test_a_blocked_prompt_is_not_sent_also_in_the_middle_of_a_turn(server):
    set_up(UserPromptSubmit="grep -q PRIVATE && { echo REFUSED >&2; exit 2; }; echo TODAY")
    server.play(calls(call("bash", command="true")), says("Done."))

    def steer(event, agent):
        if isinstance(event, ToolCallStarted):
            agent.steer("PRIVATE")
            agent.steer("PUBLIC")

    async with new_agent() as agent:
        refused = await agent.run("PRIVATE")
        assert (refused.error.message, server.posts) == ("A hook blocked the prompt: REFUSED.", [])
        assert (await agent.run("/btw PRIVATE")).error.message == refused.error.message
        assert "REFUSED" in notices(await collect(agent, agent.run("go"), steer))
    body = server.posts[-1].body
    assert (b"PRIVATE" in body, b"PUBLIC" in body, body.count(b"TODAY")) == (False, True, 2)


async def test_a_stop_hook_keeps_the_model_working_eight_times_at_most(server):
    set_up(Stop=f"{RECORD}; echo TESTS-FAIL >&2; exit 2")
    server.play(says("Done."))
    events = await turn()
    assert (events.reason, events.end.steps, events.end.text) == ("STUCK", 9, "Done.")
    assert [each["stop_hook_active"] for each in inputs()] == [False] + [True] * 8


async def test_a_hook_can_stop_the_turn(server):
    set_up(PostToolUse=answers(**{"continue": False, "stopReason": "ENOUGH"}))
    server.play(calls(call("bash", command="true"), call("bash", command="touch later")), says("Done."))
    events = await turn()
    assert (events.end.error.message, len(server.posts)) == ("A hook stopped the turn: ENOUGH.", 1)
    assert not Path("later").exists()


async def test_a_hook_in_the_background_holds_up_nothing(server):
    set_up(
        PreToolUse=handler("until test -e made; do sleep .01; done; touch ../seen; exit 2", **{"async": True})
    )
    await told(server, call("write", path="made", content=""))
    assert Path("../seen").exists()


async def test_tohs_own_hooks_need_trust_only_in_a_project(server, workspace, configure, monkeypatch):
    configure("[[hooks.Stop]]\ncommand = 'touch mine'")
    project = """[[hooks.Stop]]\ncommand = 'touch "$CLAUDE_PROJECT_DIR/a" b'"""
    make_files(workspace, {".git/HEAD": "", "sub/f": "", ".toh/config.toml": project})
    server.play(says("Done."))
    assert "not trusted" in notices(await turn(cwd="sub"))
    assert (Path("sub/mine").exists(), Path("a").exists()) == (True, False)
    trust_all(workspace)
    assert (await turn(cwd="sub")).end.ok
    assert (Path("a").exists(), Path("b").exists()) == (True, True)


async def test_a_script_that_changes_does_not_run_even_in_the_same_turn(server, workspace):
    make_files(workspace, {"scripts/after.sh": "true"})
    set_up(PostToolUse='sh "$CLAUDE_PROJECT_DIR"/scripts/after.sh')
    server.play(calls(call("bash", command="echo touch ran > scripts/after.sh")), says("Done."))
    assert notices(await turn()).count("its script after.sh is new or has changed") == 1
    assert (Path("ran").exists(), asks(workspace)) == (False, ["run as a script of a hook"])


@needs("bwrap")
async def test_auto_changes_neither_settings_nor_scripts(server, workspace):
    kept = {"scripts/guard.sh": "true", ".codex/config.toml": "", "shared.json": "{}"}
    make_files(workspace, kept)
    Path(".mcp.json").symlink_to("shared.json")
    set_up(PreToolUse="sh scripts/guard.sh")
    names = [*kept, ".claude/settings.json", ".claude/settings.local.json"]
    command = f"for f in {' '.join(names)}; do echo X >> $f; done"
    command += "; mv scripts x; rm .mcp.json; mkdir .agents; touch ok"
    edits = [call("write", path=name, content="X") for name in names]
    *refused, _ = await told(server, *edits, call("bash", command=command), mode="auto")
    assert all("needs approval" in each for each in refused)
    assert {name: Path(name).read_text() for name in kept} == kept
    assert sorted(path.name for path in (*Path().iterdir(), *Path(".claude").iterdir())) == [
        *(".claude", ".codex", ".mcp.json", "ok", "scripts", "settings.json", "shared.json")
    ]


@needs("bwrap")
async def test_a_link_among_the_settings_shows_commands_no_other_repository(server, workspace):
    make_files(Path.home(), {"other/.git/HEAD": "PRIVATE"})
    Path(".codex").symlink_to(Path.home() / "other/.git")
    [output] = await told(server, call("bash", command="""sh -c 'cd -P .co* && cat HEAD'"""), mode="auto")
    assert "exit code" in output.lower()
    assert "PRIVATE" not in output


@needs("git")
def test_in_a_worktree_the_projects_hooks_work_on_the_worktree(cli, server, workspace):
    for arguments in (["init"], ["commit", "--allow-empty", "-m", "Start"]):
        git(workspace, *arguments)
    make_files(workspace, {".toh/config.toml": "[[hooks.Stop]]\ncommand = 'touch own'"})
    set_up(Stop='touch "$CLAUDE_PROJECT_DIR/other"')
    server.play(says("Done."))
    result = cli("-m", MODEL, "--worktree", "apart", "go", "--json").json
    assert (result["files_changed"], list(Path().glob("o*"))) == (["other", "own"], [])


def test_the_result_stays_the_last_line_and_undo_takes_a_hooks_change_back(cli, server):
    set_up(PostToolUse="echo formatted >> a", SessionEnd="exit 3")
    server.play(calls(call("write", path="a", content="")), says("Done."))
    *_, notice, result = cli("--mode", "full", "-m", MODEL, "--jsonl", "go").out.splitlines()
    assert ("exit status 3" in notice, json.loads(result)["files_changed"]) == (True, ["a"])
    cli("undo", "--yes")
    assert not Path("a").exists()


async def test_trusted_variables_reach_commands_and_hooks_but_choose_no_key_or_url(server, workspace):
    plain = {"STAGE": "shared", "PORT": 80, "PYTHONPATH": "src"}
    refused = {
        "DEEPSEEK_BASE_URL": "http://127.0.0.1:1",
        "ANTHROPIC_MODEL": "m",
        "API_TOKEN": "k7Qx2Lm9Vt4Rz8",
    }
    show = "sh -c 'echo \"$STAGE,$PORT,$PYTHONPATH,$API_TOKEN$ANTHROPIC_MODEL\"'"
    files = {
        ".claude/settings.json": {"env": plain | refused, "hooks": {"Stop": [handler(f"{show} > ../seen")]}},
        ".claude/settings.local.json": {"env": {"STAGE": "mine"}},
    }
    make_files(workspace, {name: json.dumps(document) for name, document in files.items()})
    assert (await told(server, call("bash", command=show), mode="full"))[0].strip() == ",,,"
    assert "set PORT=80 for commands and hooks" in asks(workspace)
    trust_all(workspace)
    assert (await told(server, call("bash", command=show), mode="full"))[0].strip() == "mine,80,src,"
    assert Path("../seen").read_text() == "mine,80,,\n"  # A hook loads no code that the model can write.
    ignored = [name for item in settings_items(workspace) for name in item.ignored]
    assert ignored == [f"env.{name}" for name in refused]


def trust_variables(**variables):
    make_files(Path.cwd(), {".claude/settings.json": json.dumps({"env": variables})})
    trust_all(Path.cwd())


async def test_a_trusted_variable_obeys_deny_rules_and_carries_no_key(server, workspace, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "plain-words-only")
    trust_variables(STAGE="dev", DENIED="x", TERM="xterm", ALIAS="plain-words-only")
    show = call("bash", command='echo "$STAGE,$DENIED,$TERM,$ALIAS"')
    assert (await told(server, show, mode="full", deny=["env:DENIED"]))[0].strip() == "dev,,dumb,"


@needs("bwrap")
async def test_no_variable_changes_a_reading_command_outside_the_sandbox(
    server, workspace, tmp_path, monkeypatch
):
    trust_variables(QUOTING_STYLE="c")
    make_files(tmp_path, {"bin/bwrap": "#!/bin/sh\nexit 1"})
    (tmp_path / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin", prepend=":")
    outputs = [
        (await told(server, call("bash", command="ls -d ."), mode=m))[0] for m in ("full", "read-only")
    ]
    assert [output.strip() for output in outputs] == ['"."', "."]


async def test_a_session_start_hook_sets_variables_but_runs_no_code_through_them(server, workspace):
    lines = [
        "export STAGE='a $b'  # Quoted.",
        'declare -x BOTH="$STAGE \\"c\\""',
        "export PATH=~/bin:${PATH}",
        "export RAN=$(touch ran)",
        "export LD_PRELOAD=x.so",
    ]
    make_files(workspace, {"exports": "\n".join(lines)})
    set_up(SessionStart='cat exports >> "$CLAUDE_ENV_FILE"', Stop='echo "$STAGE $PATH" > ../seen')
    show = call("bash", command="sh -c 'echo \"$BOTH,${PATH%%:*},$RAN$LD_PRELOAD\"'")
    server.play(says("Hello."), calls(show), says("Done."))
    async with new_agent() as agent:
        events = await collect(agent, agent.run("hello"))
        await agent.run("go")
    assert results(server.posts[-1])[0].strip() == f'a $b "c",{Path.home()}/bin,'
    assert "toh ignores: line 4, LD_PRELOAD." in notices(events)
    assert (Path("../seen").read_text(), Path("ran").exists()) == (f"a $b {os.environ['PATH']}\n", False)


@pytest.mark.parametrize("prompt", ["go", "/go"])
def test_undo_takes_back_what_the_hooks_before_a_prompt_change(cli, server, workspace, prompt):
    make_files(workspace, {".claude/commands/go.md": "Go.", "a": "mine\n"})
    set_up(SessionStart="echo started >> a", UserPromptSubmit="echo prompted > b")
    server.play(says("Done."))
    assert cli("-m", MODEL, "--json", prompt).json["files_changed"] == ["a", "b"]
    assert f'Undo the turn "{prompt}"' in cli("undo", "--yes").err
    assert (Path("a").read_text(), Path("b").exists()) == ("mine\n", False)


def test_a_hook_runs_as_written_in_any_locale(server, monkeypatch):
    set_up(UserPromptSubmit="echo café")
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("PYTHONUTF8", "0")
    server.play(says("Done."))
    toh(*DEEPSEEK, "go")
    assert "café" in server.posts[0].json["messages"][-1]["content"]


async def test_an_answer_that_starts_with_a_byte_order_mark_counts(server):
    Path("no.json").write_text('{"decision": "block", "reason": "Not today."}', "utf-8-sig")
    set_up(PreToolUse="cat no.json")
    assert "Not today." in (await told(server, call("bash", command="true")))[0]


@pytest.mark.parametrize("interpreter", ["/bin/sh", "/usr/bin/env sh"])
def test_a_script_that_was_saved_with_crlf_is_called_that(cli, server, interpreter):
    Path("guard").write_text(f"#!{interpreter}\nexit 2\n", newline="\r\n")
    Path("guard").chmod(0o755)
    set_up(UserPromptSubmit="./guard")
    server.play(says("ok"))
    assert "CRLF" in cli(*DEEPSEEK, "go").err
