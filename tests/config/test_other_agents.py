import json
from pathlib import Path

import pytest
from support.program import needs
from support.tools import git, make_files
from support.trust import asks, trust_all

from toh_cli.config.claude_rules import read_rule
from toh_cli.config.project import deny_rules, settings_for, settings_items, trust_request
from toh_cli.config.settings import load_settings
from toh_cli.config.trust import Program, revoke_trust
from toh_cli.core.errors import TohError

TOKEN = "ghp_Dummy7Qx2Lm9Vt4Rz8Kp3Wn6Dummy7Qx2Lm9"
SETTINGS = ".claude/settings.json"


def write(folder, name, document):
    make_files(folder, {name: document if isinstance(document, str) else json.dumps(document)})


def stop_hook(command):
    return {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": command}]}]}}


def states(root):
    return {item.name: item.state for item in settings_items(root)}


def denied(root):
    return [rule for rule, _ in deny_rules(root)]


@pytest.mark.parametrize(
    ("text", "allows", "denies"),
    [
        ("Bash", "bash:*", "bash:*"),
        ("Bash(npm test:*)", "bash:npm test *", "bash:npm test *"),
        ("Bash(git\xa0push *)", "bash:git push *", "bash:git push *"),
        ("bash(rm *)", "", "bash:rm *"),
        ("Bash(*secret*)", "bash:*secret*", ""),
        ("Bash(for f in *)", "", ""),
        ("Read(.env)", "read:**/.env", "read:**/.env"),
        ("Read(./.env)", "read:../.env", "read:../.env"),
        ("Read(secrets/**)", "read:../secrets/**", "read:**/secrets"),
        ("Edit(/src/**)", "edit:../src/**", "edit:../src/**"),
        ("Edit(/app/*.md)", "edit:../app/*.md", "edit:../app/*.md"),
        ("Write(//etc/**)", "edit:/etc/**", "edit:/etc/**"),
        ("Read(~/x/**)", "read:~/x/**", "read:~/x/**"),
        ("Grep", "read:*", ""),
        ("WebFetch(domain:Example.com.)", "web_fetch:example.com", "web_fetch:example.com"),
        ("mcp__github__get_*", "mcp__github__get_*", "mcp__github__get_*"),
        ("mcp__*", "", "mcp__*"),
    ],
)
def test_a_rule_keeps_its_meaning(text, allows, denies):
    rules = (read_rule(text, effect, Path("/p"), Path("/p/app")) for effect in ("allow", "deny"))
    assert [rule.converted for rule in rules] == [allows, denies]


def test_an_anchored_allow_rule_does_not_spread_to_subfolders():
    assert read_rule("Edit(/*.md)", "allow", Path("/p"), Path("/p")).converted == "edit:/p/*.md"


def test_deny_rules_apply_at_once_and_the_rest_waits(workspace):
    permissions = {"deny": ["Bash(rm:*)"], "allow": ["Bash(ls *)"]}
    write(workspace, SETTINGS, {"permissions": permissions, **stop_hook("make")})
    write(
        workspace, ".mcp.json", {"mcpServers": {"s": {"command": "serve", "env": {"TOKEN": TOKEN, "N": 1}}}}
    )
    settings, [notice] = settings_for(workspace)
    assert (settings, denied(workspace)) == (load_settings(), ["bash:rm *"])
    assert all(words in notice.message for words in (".mcp.json", SETTINGS, "toh config trust"))
    assert asks(workspace) == [
        "run `TOKEN=[redacted] N=1 serve` as the MCP server s",
        "allow bash:ls * without asking",
        "at Stop, run `make`",
    ]
    trust_all(workspace)
    settings, notices = settings_for(workspace)
    assert (settings.allow, list(settings.mcp["s"].keys()), notices) == (("bash:ls *",), [TOKEN], [])


def test_a_repeated_key_drops_no_deny_rule(workspace):
    first = '"permissions": {"deny": ["Bash(a)"], "deny": ["Bash(b)"], "allow": ["Bash(c)"]}'
    make_files(workspace, {SETTINGS: f'{{{first}, "permissions": {{"deny": ["Bash(d)"]}}}}'})
    _, [notice] = settings_for(workspace)
    assert (sorted(denied(workspace)), asks(workspace)) == (["bash:a", "bash:b", "bash:d"], [])
    assert "has the key permissions twice" in notice.message


def test_a_change_takes_away_only_what_it_touches(workspace):
    write(workspace, SETTINGS, {"permissions": {"allow": ["Bash(ls)"]}, **stop_hook("sh a.sh")})
    make_files(workspace, {"a.sh": "true", ".toh/config.toml": 'allow = ["bash:pwd"]'})
    trust_all(workspace)
    write(workspace, ".claude/settings.local.json", stop_hook("new"))
    write(
        workspace, SETTINGS, {"model": "opus", "permissions": {"allow": ["Bash(ls)"]}, **stop_hook("sh a.sh")}
    )
    write(workspace, "a.sh", "false")
    assert settings_for(workspace)[0].allow == ("bash:pwd", "bash:ls")
    assert [item.path.name for item in trust_request(workspace)] == ["settings.local.json", "a.sh"]
    assert states(workspace)["Stop: sh a.sh"] == "untrusted"
    write(workspace, SETTINGS, {"permissions": {"allow": ["Bash(ls)"]}, **stop_hook("other")})
    assert settings_for(workspace)[0].allow == ("bash:pwd",)


@pytest.mark.parametrize(
    ("command", "scripts"),
    [
        ("./a.sh b.py", "a.sh"),
        ('X=1 uv run --with ruff "${CLAUDE_PROJECT_DIR}/b.py" a.sh', "b.py"),
        ('python3 "$(git rev-parse --show-toplevel)/b.py" || sh a.sh', "b.py a.sh"),
        ("bash -c 'cd sub && ./c.sh'", "sub/c.sh"),
        ('echo "$(./a.sh)"\n. sub/c.sh', "a.sh sub/c.sh"),
        ("# Don't skip it\nsh hooks/run.sh", "hooks/run.sh hooks/main.py hooks/lib/util.py"),
        ("python3 -m hooks.main b.py", "hooks/main.py hooks/lib/util.py"),
        ("ruff format b.py; python -m black b.py; echo x >> a.sh; /bin/true", ""),
    ],
)
def test_a_hooks_scripts_are_what_it_runs_and_not_what_it_works_on(workspace, command, scripts):
    make_files(
        workspace, dict.fromkeys(("a.sh", "b.py", "sub/c.sh", "hooks/lib/util.py", "hooks/other.py"), "")
    )
    make_files(
        workspace, {"hooks/run.sh": 'python "$DIR/main.py" ../b.py', "hooks/main.py": "import lib.util"}
    )
    program = Program(command, workspace, workspace, "a hook", "project")
    assert program.scripts() == [workspace / name for name in scripts.split()]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".mcp.json", {"mcpServers": {"s": {"command": "node", "args": ["${CLAUDE_PROJECT_DIR}/a/s.py"]}}}),
        (".toh/config.toml", '[mcp.s]\ncommand = "python"\nargs = ["${ENTRY:-s.py}"]\ncwd = "a"'),
        (".codex/config.toml", '[mcp_servers.s]\ncommand = "uv"\nargs = ["run", "python", "-m", "a.s"]'),
    ],
)
def test_trust_in_a_server_covers_its_script(workspace, file, text):
    write(workspace, file, text)
    write(workspace, "a/s.py", "1")
    trust_all(workspace)
    assert list(settings_for(workspace)[0].mcp) == ["s"]
    write(workspace, "a/s.py", "22")
    settings, [notice] = settings_for(workspace)
    assert (settings.mcp, states(workspace)) == ({}, {"s": "untrusted"})
    assert "its script s.py is new or has changed" in notice.message
    assert asks(workspace) == ["run as a script of the MCP server s"]


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("python3 -c 'import sys, re'", "enum.py"),
        ("~/.claude/check.sh", "json/__init__.py"),
        ("jq -r .file | xargs npx prettier", "package.json"),
        ("make lint", "Makefile"),
    ],
)
def test_the_users_hook_runs_no_code_of_a_project_that_is_not_trusted(workspace, command, file):
    write(Path.home(), SETTINGS, stop_hook(command))
    write(Path.home(), ".claude/check.sh", "python3 -c 'import json'")
    write(workspace, "app.py", "")
    trust_all(workspace)
    assert set(states(workspace).values()) == {"loaded"}
    write(workspace, file, "")
    assert set(states(workspace).values()) == {"untrusted"}
    trust_all(workspace)
    assert set(states(workspace).values()) == {"loaded"}


def test_a_projects_settings_cannot_be_a_link_to_any_file(workspace):
    write(Path.home(), "tokens.json", {"PRIVATE": {}})
    write(Path.home(), "dotfiles/settings.json", {"permissions": {"deny": ["Bash"]}})
    (workspace / ".mcp.json").symlink_to(Path.home() / "tokens.json")
    (workspace / ".claude").symlink_to(Path.home() / "dotfiles")
    assert states(workspace) == {".mcp.json": "skipped", "deny Bash": "loaded"}
    assert "links to something outside the project" in settings_for(workspace)[1][0].message


def test_settings_that_link_to_nothing_are_named(workspace):
    (Path.home() / ".claude").mkdir()
    (Path.home() / SETTINGS).symlink_to("moved.json")
    assert "settings.json links to nothing" in settings_for(workspace)[1][0].message


def test_the_users_files_are_trusted_once_for_all_projects(workspace, tmp_path):
    write(Path.home(), SETTINGS, stop_hook("mine"))
    state = {
        "mcpServers": {"all": {"command": "a"}},
        "projects": {str(workspace): {"mcpServers": {"here": {"command": "b"}}}},
    }
    write(Path.home(), ".claude.json", state)
    trust_all(workspace)
    write(Path.home(), ".claude.json", state | {"numStartups": 2})
    (other := tmp_path / "other").mkdir()
    assert states(workspace) == dict.fromkeys(("all", "Stop: mine", "here"), "loaded")
    assert states(other) == states(Path.home()) == dict.fromkeys(("all", "Stop: mine"), "loaded")
    revoke_trust(other)
    assert set(states(workspace).values()) == {"untrusted"}


@needs("git")
def test_a_worktree_shares_trust_and_the_local_settings(workspace, tmp_path):
    write(workspace, SETTINGS, stop_hook("sh a.sh"))
    write(workspace, "a.sh", "true")
    for arguments in (
        ["init"],
        ["add", "."],
        ["commit", "-m", "Start"],
        ["worktree", "add", tmp_path / "tree"],
    ):
        git(workspace, *arguments)
    write(
        workspace,
        ".claude/settings.local.json",
        {"permissions": {"deny": ["Bash(rm *)"], "allow": ["Bash(ls)"]}},
    )
    trust_all(workspace)
    worktree = (tmp_path / "tree").resolve()
    assert states(worktree) == dict.fromkeys(("allow Bash(ls)", "deny Bash(rm *)", "Stop: sh a.sh"), "loaded")


def test_codexs_files_are_read(workspace):
    config = """
    model = "gpt"
    [mcp_servers.web]
    url = "https://example.com"
    bearer_token_env_var = "WEB"
    enabled_tools = ["get"]
    tool_timeout_sec = 5
    required = true
    [[hooks.Stop]]
    hooks = [{ type = "command", command = "inline" }]
    """
    rules = 'prefix_rule(pattern=["git", ["push", "rm"]], decision="forbidden")\nprefix_rule(pattern=["ls"])'
    make_files(workspace, {".codex/config.toml": config, ".codex/rules/default.rules": rules})
    write(workspace, ".codex/hooks.json", stop_hook("apart"))
    assert denied(workspace) == ["bash:git push *", "bash:git rm *"]
    trust_all(workspace)
    settings, _ = settings_for(workspace)
    web = settings.mcp["web"]
    assert (web.headers, web.tools, web.timeout) == ({"Authorization": "Bearer ${WEB}"}, ("get",), 5)
    assert settings.allow == ("bash:ls *",)
    assert [item.ignored for item in settings_items(workspace) if item.ignored] == [("required",), ("model",)]
    assert {"Stop: inline": "loaded", "Stop: apart": "loaded"}.items() <= states(workspace).items()


def test_what_toh_cannot_use_is_named_and_takes_nothing_with_it(workspace):
    handlers = [{"type": "prompt", "prompt": "ok?"}, {"command": "good", "statusMessage": "…"}]
    hooks = {
        "Stop": [{"hooks": handlers}],
        "Setup": [{"command": "x"}],
        "PreToolUse": [{"matcher": "(", "command": "y"}],
    }
    permissions = {"deny": ["Skill(x)", "Read(a)"], "allow": [f"Bash(T={TOKEN} ls)"], "defaultMode": "plan"}
    write(workspace, SETTINGS, {"hooks": hooks, "permissions": permissions})
    write(
        workspace,
        ".mcp.json",
        {"mcpServers": {"a": {"type": "ws", "url": "ws://x"}, "b": 5, "c": {"command": "c"}}},
    )
    trust_all(workspace)
    items = settings_items(workspace)
    assert [item.name for item in items if item.state == "loaded"] == ["c", "Stop: good", "deny Read(a)"]
    assert all(item.reason for item in items if item.state == "skipped")
    assert [name for item in items for name in item.ignored] == ["statusMessage", "permissions.defaultMode"]
    assert TOKEN not in repr((items, settings_for(workspace)))
    [notice] = settings_for(workspace)[1]
    assert "cannot apply the rule deny Skill(x)" in notice.message


def test_a_file_as_people_save_it_works_and_a_broken_one_drops_no_deny_rule(workspace):
    write(workspace, SETTINGS, '\ufeff{\r\n// Mine\r\n"permissions": {"deny": ["Read(//etc/**)",]}}')
    assert denied(workspace) == ["read:/etc/**"]
    write(workspace, SETTINGS, '{"permissions": {"deny": [], ')
    assert (denied(workspace), "not valid" in settings_for(workspace)[1][0].message) == ([], True)
    write(workspace, SETTINGS, '{"permissions": {"deny": ["Bash"], ')
    with pytest.raises(TohError, match=r"settings\.json is not valid"):
        denied(workspace)


def test_tohs_own_server_wins_and_claude_codes_switches_hold(workspace, configure):
    configure("mcp.a.command = 'mine'")
    write(workspace, ".mcp.json", {"mcpServers": {name: {"command": "theirs"} for name in "abc"}})
    write(Path.home(), SETTINGS, stop_hook("mine"))
    write(
        workspace, SETTINGS, stop_hook("theirs") | {"disableAllHooks": True, "disabledMcpjsonServers": ["b"]}
    )
    trust_all(workspace)
    assert {name: s.command for name, s in settings_for(workspace)[0].mcp.items()} == {
        "a": "mine",
        "c": "theirs",
    }
    assert {"Stop: mine": "loaded", "Stop: theirs": "skipped"}.items() <= states(workspace).items()


def test_one_setting_turns_them_off_but_an_untrusted_project_cannot(workspace, configure):
    write(Path.home(), SETTINGS, {"permissions": {"deny": ["Bash"]}, **stop_hook("mine")})
    write(workspace, ".toh/config.toml", "other_agents = false")
    assert denied(workspace) == ["bash:*"]
    configure("other_agents = false")
    assert (denied(workspace), settings_items(workspace)) == ([], [])


@pytest.mark.parametrize(
    ("toml", "problem"),
    [
        ("[[hooks.Stopp]]\ncommand = 'x'", "hooks.Stopp: no such setting; did you mean Stop?"),
        ("[[hooks.Stop]]\ncomand = 'x'", "hooks.Stop.comand: no such setting; did you mean command?"),
        ("[[hooks.Stop]]\ncommand = 'x'\nmatcher = '('", "not a regular expression"),
    ],
)
def test_a_mistake_in_a_hooks_table_is_named(configure, toml, problem):
    configure(toml)
    with pytest.raises(TohError) as raised:
        load_settings()
    assert problem in raised.value.message


def test_codexs_other_settings_are_no_server_and_a_blank_field_is_no_setting(workspace):
    server = 'command = "serve"\nargs = ["a"]\nurl = ""\nenv_vars = ["A", {name = "B"}]'
    write(workspace, ".codex/config.toml", f'model = "gpt"\n[mcp_servers.s]\n{server}')
    trust_all(workspace)
    assert [item.name for item in settings_items(workspace) if item.kind == "mcp"] == ["s"]
    loaded = settings_for(workspace)[0].mcp["s"]
    assert (loaded.args, list(loaded.env)) == (("a",), ["A", "B"])


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        (SETTINGS, '{\n// why\n"a": 1\n"b": 2}', "line 4 column 1. It"),
        (SETTINGS, '{\n// why\n\xa0"a": 1}', "line 3 column 1, where it has U+00A0 NO-BREAK SPACE."),
        (".codex/config.toml", "a = “b”", "U+201C LEFT DOUBLE QUOTATION MARK"),
    ],
)
def test_a_mistake_is_given_its_line_and_a_lookalike_its_name(workspace, name, text, said):
    write(workspace, name, text)
    assert said in settings_for(workspace)[1][0].message
