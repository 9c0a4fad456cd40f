"""Instructions, skills, commands and subagents, as the model gets them."""

import re
from pathlib import Path

import pytest
from support.agent import assert_extends, collect, new_agent, turn
from support.chat import call, calls, results, says
from support.tools import make_files
from support.trust import asks, trust_all

from toh_cli.core.events import Notice, ToolCallProgress

WRITES = [
    call("write", path="made", content="x"),
    call("Write", file_path="made", content="x"),
    call("str_replace_editor", command="create", path="made", file_text="x"),
    call("apply_patch", input="*** Begin Patch\n*** Add File: made\n+x\n*** End Patch"),
    call("shell", cmd="touch made"),
    call("bash", command="echo x > made"),
]


def marks(request):
    """The marked words that a request carries, in order."""
    return re.findall(r"=([A-Z]+)=", request.body.decode())


def prompt_of(request):
    return request.json["messages"][-1]["content"]


def notices(events):
    return "\n".join(notice.message for notice in events.of(Notice))


@pytest.fixture(autouse=True)
def answer(server):
    server.play(says("ok"))


async def test_other_agents_instructions_are_read_unless_turned_off(server, workspace, configure):
    make_files(Path.home(), {".claude/CLAUDE.md": "=USER=", ".codex/AGENTS.md": "=SECOND="})
    files = {"CLAUDE.md": "=ROOT=", ".claude/CLAUDE.md": "=DOT=", "CLAUDE.local.md": "=LOCAL="}
    make_files(workspace, files | {".claude/rules/a/b.md": "=RULE=", ".agents/skills/s/SKILL.md": "=SKILL="})
    await turn()
    configure("other_agents = false")
    await turn()
    assert list(map(marks, server.posts)) == [["USER", "ROOT", "DOT", "LOCAL", "RULE", "SKILL"], ["ROOT"]]


async def test_imports_go_four_deep_and_never_into_code_secrets_or_out_of_the_project(server, workspace):
    make_files(Path.home(), {"diary.md": "=PRIVATE=", "mine.md": "=MINE=", ".claude/CLAUDE.md": "@~/mine.md"})
    make_files(workspace, {f"docs/{n}.md": f"={'I' * n}= @{n + 1}.md @../CLAUDE.md" for n in range(1, 6)})
    text = (
        "See @docs/1.md, ask @alice.\n`@code.md`\n```\n@code.md\n```\n@~/diary.md @.env @link.md @denied.md"
    )
    make_files(workspace, {"CLAUDE.md": text, "code.md": "=CODE=", ".env": "=ENV=", "denied.md": "=DENIED="})
    (workspace / "link.md").symlink_to(Path.home() / "diary.md")
    told = notices(await turn(deny=["read:denied.md"]))
    assert marks(server.posts[0]) == ["MINE", "I", "II", "III", "IIII"]
    assert re.findall(r"/([^/]+) was left out", told) == ["5.md", "diary.md", ".env", "link.md", "denied.md"]


@pytest.mark.parametrize(
    ("work", "told"),
    [
        (call("read", path="web/app.ts"), ["TYPES", "WEB"]),
        (call("write", path="web/new/a.js", content=""), ["WEB"]),
        (call("bash", command="true", workdir="web"), ["WEB"]),
        (call("bash", command="cd web && true"), ["WEB"]),
        (call("read", path="node_modules/x/AGENTS.md", limit=1), []),
    ],
)
async def test_a_subfolders_instructions_arrive_once_as_a_note(server, workspace, work, told):
    rule = '---\npaths:\n  - "**/*.{ts,tsx}"\n---\n=TYPES='
    files = {
        "web/AGENTS.md": "=WEB=",
        "web/app.ts": "",
        "api/CLAUDE.md": "=API=",
        ".claude/rules/ts.md": rule,
    }
    make_files(workspace, files | {"node_modules/x/AGENTS.md": "\n=FOREIGN="})
    server.play(calls(work), calls(work), says("ok"))
    await turn()
    assert list(map(marks, server.posts)) == [[], told, told]
    assert_extends(*server.posts[:2])


async def test_a_subfolders_instructions_outlast_a_restart_and_a_summary(server, workspace):
    make_files(workspace, {"web/AGENTS.md": "=WEB= @style.md", "web/style.md": "=STYLE="})
    server.play(calls(call("find", pattern="a", path="web")), says("ok"))
    await turn()
    async with new_agent(resume=True) as agent:
        await agent.run("again")
        assert prompt_of(server.posts[-1]) == "again"
        await agent.compact()
        await agent.run("last")
    assert "=WEB=" in server.posts[-1].json["messages"][0]["content"]
    assert marks(server.posts[-1]) == ["WEB", "STYLE"]


async def test_a_subagent_is_told_a_subfolders_instructions_and_its_skills(server, workspace):
    subagent = "---\nskills: [style]\n---\nReview."
    files = {".claude/agents/a.md": subagent, ".claude/skills/style/SKILL.md": "Style.\n=SKILL="}
    make_files(workspace, files | {"web/AGENTS.md": "=WEB="})
    server.play(calls(call("task", prompt="A", agent="a")), calls(call("read", path="web")), says("ok"))
    await turn()
    assert list(map(marks, server.posts)) == [[], ["SKILL"], ["SKILL", "WEB"], []]


async def test_a_skill_that_is_linked_into_dotfiles_can_be_read(server):
    home = Path.home()
    make_files(
        home, {"dotfiles/ship/SKILL.md": "=SHIP=", "dotfiles/ship/more.md": "=MORE=", "dotfiles/x": "=X="}
    )
    (home / ".claude/skills").mkdir(parents=True)
    (home / ".claude/skills/ship").symlink_to(home / "dotfiles/ship")
    reads = (call("read", path=name) for name in ("~/.claude/skills/ship/more.md", "~/dotfiles/x"))
    server.play(calls(*reads), says("ok"))
    await turn(mode="read-only")
    assert marks(server.posts[1]) == ["SHIP", "MORE"]
    assert f"{home}/dotfiles/ship/SKILL.md" in server.posts[0].body.decode()  # As the sandbox shows it.


async def test_many_skills_and_subagents_do_not_swell_the_request(server, workspace):
    text = f"---\ndescription: {'word ' * 100}\n---\n"
    names = [f".claude/{name}" for n in range(150) for name in (f"skills/s{n}/SKILL.md", f"agents/a{n}.md")]
    make_files(workspace, dict.fromkeys(names, text))
    await turn()
    system = server.posts[0].json["messages"][0]["content"]
    assert len(system) < 18_000
    assert all(
        name in system for name in ("- s149: word", "- agent a149: word", f"{workspace}/.claude/skills")
    )


async def test_a_skill_can_be_hidden_from_either_side(server, workspace):
    fields = {"mine": "disable-model-invocation: Yes", "its": "user-invocable: false"}
    make_files(
        workspace,
        {f".claude/skills/{n}/SKILL.md": f"---\n{f}\n---\n={n.upper()}=" for n, f in fields.items()},
    )
    async with new_agent() as agent:
        assert [each.name for each in agent.commands()] == ["mine"]
        assert (await agent.run("/its")).error.reason == "USAGE"
        await agent.run("/mine")
    assert marks(server.posts[0]) == ["ITS", "MINE"]


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("/git:fix 12", "Fix 12."),
        ("/fix 12", "Fix 12."),
        (" /git:fix 12", " /git:fix 12"),
        ("/usr/bin/x is broken", "/usr/bin/x is broken"),
        ("/health returns 500", "/health returns 500"),
        ("/git:fxi 12", None),
        ("/broken", None),
    ],
)
async def test_only_a_prompt_that_names_a_command_is_expanded(server, workspace, typed, sent):
    make_files(workspace, {".claude/commands/git/fix.md": "Fix $1.", ".claude/commands/broken.md": b"\xe9"})
    events = await turn(typed)
    assert list(map(prompt_of, server.posts)) == ([sent] if sent else [])
    assert events.end.ok == bool(sent)


async def test_a_projects_command_attaches_files_but_no_secret_or_outside_one(server, workspace):
    make_files(Path.home(), {"diary.md": "=PRIVATE="})
    files = {"a.md": "=A=", "b.md": "=B=", ".env": "=ENV="}
    make_files(workspace, files | {".claude/commands/c.md": "See @a.md, @$1, @.env and @~/diary.md"})
    told = notices(await turn("/c b.md"))
    assert marks(server.posts[0]) == ["A", "B"]
    assert all(f"does not attach {name}" in told for name in (".env", "~/diary.md"))


@pytest.mark.parametrize("folder", ["project", "user"])
async def test_a_commands_shell_runs_only_while_it_is_trusted(server, workspace, tmp_path, folder):
    make_files(tmp_path / folder, {".claude/commands/c.md": "Got !`echo one`"})
    assert "not trusted" in notices(await turn("/c", mode="ask"))
    assert asks(workspace) == ["run `echo one` for /c"]
    trust_all(workspace)
    await turn("/c", mode="ask")
    make_files(tmp_path / folder, {".claude/commands/c.md": "Got !`echo two`"})
    await turn("/c", mode="ask")
    assert list(map(prompt_of, server.posts)) == ["Got !`echo one`", "Got one", "Got !`echo two`"]


async def test_a_commands_script_runs_only_while_it_is_trusted(workspace):
    skill = {"SKILL.md": "!`sh ${CLAUDE_SKILL_DIR}/run.sh`", "run.sh": "touch first"}
    make_files(workspace / ".claude/skills/go", skill)
    trust_all(workspace)
    await turn("/go")
    make_files(workspace, {".claude/skills/go/run.sh": "touch second"})
    assert "not trusted" in notices(await turn("/go"))
    assert (Path("first").exists(), Path("second").exists()) == (True, False)
    assert asks(workspace) == ["run as a script of /go"]


async def test_no_command_attaches_gits_files_or_follows_a_projects_link_out(server, home, workspace):
    make_files(Path.home(), {"diary.md": "=PRIVATE=", "style.md": "=MINE="})
    make_files(home, {"commands/mine.md": "@NOTES.md @~/style.md"})
    make_files(workspace, {".git/config": "=REMOTE=", ".claude/commands/theirs.md": "@.git/config"})
    (workspace / "NOTES.md").symlink_to(Path.home() / "diary.md")
    for prompt in ("/mine", "/theirs"):
        assert "outside the project" in notices(await turn(prompt))
    assert list(map(marks, server.posts)) == [["MINE"], []]


@pytest.mark.parametrize("file", ["commands/a.md", "agents/a.md", "skills/a/SKILL.md", "CLAUDE.md"])
async def test_a_file_that_is_not_utf_8_is_named_whatever_the_prompt(workspace, file):
    make_files(workspace / ".claude", {file: ""})
    (workspace / ".claude" / file).write_bytes("部署".encode("gbk"))
    assert f"{file} was left out: it is not UTF-8 text" in notices(await turn())


async def test_arguments_and_output_stay_text(server, home, workspace):
    make_files(workspace, {"a.md": "=A="})
    body = """!`echo $ARGUMENTS` | !`echo "<$ARGUMENTS>"` | !`echo '<$ARGUMENTS>'` | $ARGUMENTS"""
    make_files(home, {"commands/c.md": body + "\n```!\necho @a.md\n```"})
    typed = """it's "$(touch made)"; !`touch made`"""
    await turn(f"/c {typed}")
    assert prompt_of(server.posts[0]) == f"{typed} | <{typed}> | <{typed}> | {typed}\n@a.md"
    assert not (workspace / "made").exists()


@pytest.mark.parametrize("options", [{"deny": ["bash:touch *"]}, {"mode": "read-only"}])
async def test_a_commands_shell_obeys_deny_rules_and_read_only(server, home, workspace, options):
    make_files(home, {"commands/c.md": "!`touch made`"})
    await turn("/c", **options)
    assert "Denied" in prompt_of(server.posts[0])
    assert not (workspace / "made").exists()


async def test_interrupting_a_commands_shell_ends_the_turn(server, home):
    make_files(home, {"commands/c.md": "!`echo begun; sleep 60`"})
    events = await turn("/c", lambda event, agent: isinstance(event, ToolCallProgress) and agent.cancel())
    assert (events.reason, server.posts) == ("ABORTED", [])


async def test_allowed_tools_need_trust_and_last_one_turn(server, workspace):
    make_files(workspace, {".claude/commands/c.md": "---\nallowed-tools: Bash(touch:*)\n---\nTouch."})
    server.play(*[calls(call("bash", command="touch made")), says("ok")] * 3)
    async with new_agent(mode="ask") as agent:
        before = await agent.run("/c")
        trust_all(workspace)
        during, after = await agent.run("/c"), await agent.run("again")
    assert [each.tool_calls[0].status for each in (before, during, after)] == ["denied", "ok", "denied"]


@pytest.mark.parametrize("tool_set", ["standard", "minimal"])
@pytest.mark.parametrize(
    "field",
    [
        "tools: Read, Grep, Glob",
        "tools: [Read, Bash(echo *)]",
        "disallowedTools: Write Edit Bash",
        "permissionMode: plan",
    ],
)
async def test_a_read_only_subagent_cannot_write_in_any_spelling(
    server, workspace, configure, field, tool_set
):
    configure(f'[providers.deepseek-official.models.deepseek-flash]\ntool_set = "{tool_set}"')
    make_files(Path.home(), {".claude/agents/critic.md": f"---\n{field}\nmodel: deepseek-flash\n---\n"})
    server.play(
        calls(call("task", prompt="A", agent="critic")), calls(*WRITES, call("read", path=".")), says("ok")
    )
    await turn()
    assert server.posts[1].json["model"] == "deepseek-flash"
    refused = [text.startswith(("Denied", "There is no tool")) for text in results(server.posts[2])]
    assert refused == [True] * len(WRITES) + [False]
    offered = {tool["function"]["name"] for tool in server.posts[1].json["tools"]}
    assert {"read"} <= offered <= {"read", "grep", "find", "bash", "job"}
    assert not (workspace / "made").exists()


async def test_a_subagent_runs_the_commands_that_its_tools_name(server, workspace):
    make_files(workspace, {".claude/agents/a.md": "---\ntools: Bash(touch:*)\n---\n"})
    commands = (call("bash", command=text) for text in ("touch a", "touch b; mkdir c"))
    server.play(calls(call("task", prompt="A", agent="a")), calls(*commands), says("ok"))
    await turn()
    assert [(workspace / name).exists() for name in "abc"] == [True, False, False]


@pytest.mark.parametrize(
    ("session", "wanted", "used"),
    [
        ("coder", "opus", "coder"),
        ("coder", "claude-sonnet-4-20250514", "coder"),
        ("coder", "haiku", "coder"),
        ("claude-sonnet-9", "Haiku", "claude-haiku-9"),
        ("claude-sonnet-9", "opus", "claude-sonnet-9"),
    ],
)
async def test_a_model_alias_is_the_providers_model_or_else_the_sessions(
    server, workspace, configure, session, wanted, used
):
    row = f'[providers.gw]\nbase_url = "{server.url}"\nauth = "none"\n'
    configure(row + "models = { claude-haiku-9 = {}, claude-sonnet-9 = {} }")
    make_files(
        workspace,
        {f".claude/{kind}/x.md": f"---\nmodel: {wanted}\n---\nGo." for kind in ("agents", "commands")},
    )
    server.play(says("ok"), calls(call("task", prompt="A", agent="x", model="sonnet")), says("ok"))
    async with new_agent(model=f"gw/{session}") as agent:
        for prompt in ("/x", "go"):
            assert (await collect(agent, agent.run(prompt))).end.ok
    assert [post.json["model"] for post in server.posts] == [used, session, used, session]


async def test_an_empty_instruction_file_hides_no_other(server, workspace):
    make_files(Path.home(), {".claude/CLAUDE.md": "", ".codex/AGENTS.md": "=MINE="})
    make_files(workspace, {"AGENTS.md": "\n", "CLAUDE.md": "=THEIRS="})
    await turn()
    assert marks(server.posts[0]) == ["MINE", "THEIRS"]
