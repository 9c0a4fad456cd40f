import json
from pathlib import Path

import pytest

from toh_cli.config.project import settings_items
from toh_cli.config.settings import SuppliedMcpSettings, load_settings
from toh_cli.core.errors import TohError
from toh_cli.manage.mcp import add_server, check_servers, list_servers, remove_server

LITERAL = "sk-live-0123456789abcdef"


@pytest.mark.parametrize(
    "fields",
    [
        {"command": "x", "env": {"ANYTHING": LITERAL}},
        {"command": "x", "env": {"GITHUB_TOKEN": "hunter2hunter2"}},
        {"command": "x", "env": {"GITHUB_TOKEN": "${UNSET:-hunter2hunter2}"}},
        {"command": "x", "args": [f"--key={LITERAL}"]},
        {"url": "https://example.com", "headers": {"Authorization": "Bearer hunter2hunter2"}},
        {"url": "https://example.com/?api_key=hunter2hunter2"},
        {"url": "https://me:hunter2hunter2@example.com/"},
    ],
)
def test_a_literal_key_is_refused_and_not_repeated(home, fields):
    with pytest.raises(TohError, match="holds a key") as refusal:
        add_server("t", fields)
    assert "hunter2" not in refusal.value.message
    assert LITERAL not in refusal.value.message
    assert not (home / "config.toml").exists()


@pytest.mark.parametrize(
    "table",
    [
        "",
        'command = "x"\nurl = "https://example.com"',
        'url = "example.com"',
        'url = "https://example.com"\nenv = { A = "b" }',
        f'command = "x"\nenv = {{ TOKEN = "{LITERAL}" }}',
    ],
)
def test_a_table_that_cannot_work_is_named(configure, table):
    configure(f"[mcp.t]\n{table}")
    with pytest.raises(TohError, match="mcp"):
        load_settings()


def test_an_editors_server_may_hold_a_key_which_is_then_masked():
    server = SuppliedMcpSettings(command="x", env={"TOKEN": "from-the-editor-1234"})
    assert list(server.keys()) == ["from-the-editor-1234"]
    assert list(SuppliedMcpSettings("x", (f"--key={LITERAL}",)).keys()) == [LITERAL]


def test_adding_and_removing_keep_the_rest_of_the_file(home, configure, workspace):
    configure('mode = "auto"  # mine\n')
    add_server("t", {"command": "x", "args": ["-y"], "env": {"TOKEN": "${T}"}, "url": None})
    add_server("u", {"url": "https://example.com/?key=${K}"})
    with pytest.raises(TohError, match="already"):
        add_server("t", {"command": "other"})
    assert [(each.name, each.args) for each in list_servers(workspace)[0]] == [("t", ("-y",)), ("u", ())]
    remove_server("t")
    with pytest.raises(TohError, match="no MCP server named t"):
        remove_server("t")
    assert (home / "config.toml").read_text().startswith('mode = "auto"  # mine\n')


def test_the_list_gives_each_servers_file_and_state_and_no_key(workspace, cli):
    cli("mcp", "add", "--transport", "sse", "mine", "https://example.com/sse")
    assert load_settings().mcp["mine"].transport == "sse"
    servers = {"theirs": {"command": "y\x1b[2J", "args": [f"--key={LITERAL}"]}, "odd": {"type": "ws"}}
    (workspace / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    listed = cli("mcp", "list", "--json").json
    assert [(s["source"], Path(s["path"]).name, s["state"], s["enabled"]) for s in listed] == [
        ("user", "config.toml", "loaded", True),
        ("project", ".mcp.json", "skipped", False),
        ("project", ".mcp.json", "untrusted", False),
    ]
    shown = cli("mcp", "list").out
    assert ".mcp.json; waiting for trust" in shown
    assert not any(text in shown + str(listed[2]["args"]) for text in (LITERAL, "\x1b"))


def test_a_disabled_server_does_not_count_as_loaded(configure, workspace):
    configure('[mcp.t]\ncommand = "x"\nenabled = false')
    assert [(item.state, item.reason) for item in settings_items(workspace)] == [
        ("skipped", "it is disabled")
    ]


async def test_a_check_says_why_a_server_fails(workspace):
    add_server("t", {"command": "./absent"})
    [checked] = await check_servers(workspace, list_servers(workspace)[0])
    assert "./absent" in checked.status.error
