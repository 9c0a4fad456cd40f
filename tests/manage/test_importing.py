import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.program import KEY
from support.providers import files_holding, route, sent_key, serve_models

from toh_cli.config.settings import load_settings

URL = "http://127.0.0.1:1"
CLAUDE = {"env": {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_AUTH_TOKEN": KEY}, "model": "big[1m]"}
CODEX = f'model = "big"\nmodel_provider = "demo"\n[model_providers.demo]\nbase_url = "{URL}/v1"\n'
OPENCODE = """{ // mine
  "model": "demo/x",
  "providers": {"demo": {
    "package": "aisdk:@ai-sdk/openai-compatible",
    /* where */ "settings": {"baseURL": "URL/v1",},
    "models": {"x": {"modelID": "big"}},
  }}
}""".replace("URL/", f"{URL}/")
PI = {"baseUrl": f"{URL}/v1", "api": "openai-completions", "apiKey": KEY, "models": [{"id": "big"}]}


def write(files):
    for name, content in files.items():
        path = Path.home() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".db":
            table, rows = content
            with closing(sqlite3.connect(path)) as database, database:
                database.execute(f"CREATE TABLE {table}")
                database.executemany(f"INSERT INTO {table.split('(')[0]} VALUES (?, ?, ?)", rows)
        else:
            path.write_text(
                content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig"
            )


SOURCES = {
    "claude-code": ("claude-code", "anthropic_messages", {".claude/settings.json": CLAUDE}),
    "codex": (
        "demo",
        "responses",
        {
            ".codex/config.toml": CODEX + "requires_openai_auth = true",
            ".codex/auth.json": {"OPENAI_API_KEY": KEY},
        },
    ),
    "opencode": (
        "demo",
        "chat_completions",
        {
            ".config/opencode/opencode.jsonc": OPENCODE,
            ".local/share/opencode/opencode.db": (
                "credential(integration_id, value, active)",
                [("demo", json.dumps({"type": "key", "key": key}), key == KEY) for key in (KEY, "replaced")],
            ),
        },
    ),
    "pi": ("demo", "chat_completions", {".pi/agent/models.json": {"providers": {"demo": PI}}}),
    "cc-switch": (
        "My-Relay",
        "anthropic_messages",
        {
            ".cc-switch/cc-switch.db": (
                "providers(app_type, name, settings_config)",
                [(app, "My Relay", json.dumps(CLAUDE)) for app in ("claude", "claude-desktop", "novel")],
            )
        },
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_provider_is_previewed_then_copied_once(cli, source):
    id, api, files = SOURCES[source]
    write(files)
    assert id in cli("providers", "import", source, status=2).out
    assert load_settings().providers == {}
    cli("providers", "import", source, "--yes")
    assert "already here" in cli("providers", "import", source, "--yes").err
    assert (list(load_settings().providers), load_settings().model) == ([id], f"{id}/big")
    assert (route(f"{id}/big").api, route(f"{id}/big").base_url, sent_key(f"{id}/big")) == (
        api,
        f"{URL}/v1",
        KEY,
    )


def test_another_key_at_the_same_endpoint_is_another_provider(cli):
    for key in (KEY, "a-second-key", KEY):
        write({".pi/agent/models.json": {"providers": {"demo": PI | {"apiKey": key}}}})
        cli("providers", "import", "pi", "--yes")
    assert {id: sent_key(f"{id}/m") for id in load_settings().providers} == {
        "demo": KEY,
        "demo-2": "a-second-key",
    }


def test_a_preset_set_up_by_variables_alone_is_no_duplicate(cli, server):
    write({".pi/agent/models.json": {"providers": {"demo": PI | {"baseUrl": server.url}}}})
    cli("providers", "import", "pi", "--yes")
    assert list(load_settings().providers) == ["demo"]


@pytest.mark.parametrize(
    "key",
    [
        *("[YOUR-API-KEY]", "<key>", "{api key}", "YOUR_API_KEY", "sk-or-v1-xxxx", "sk-***", "API_KEY_HERE"),
        *("DEEPSEEK_API_KEY", "$MY_KEY", "sk-12****cd"),
    ],
)
def test_opencodes_older_file_is_found_and_a_placeholder_is_no_key(cli, home, key):
    demo = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": URL, "apiKey": key}}
    write({".config/opencode/config.json": {"provider": {"demo": demo}}})
    assert "toh login demo" in cli("providers", "import", "opencode", "--yes").err
    assert not (home / "credentials.json").exists()


def test_grants_commands_and_placeholders_are_left_behind(cli, home, workspace):
    rows = {
        "command": "!touch ran",
        "blank": "your-api-key",
        "plan": "sk-ant-oat01-GRANT",
        "variable": "$DEMO_KEY",
    }
    providers = {id: PI | {"apiKey": key, "headers": {"X-Token": "LITERAL"}} for id, key in rows.items()}
    saved = {"anthropic": {"type": "oauth", "refresh": "GRANT"}}
    write({".pi/agent/models.json": {"providers": providers}, ".pi/agent/auth.json": saved})
    cli("providers", "import", "pi", "--yes")
    imported = load_settings().providers
    assert (list(imported), imported["variable"].key_env) == (list(rows), "DEMO_KEY")
    assert not (home / "credentials.json").exists()
    assert files_holding(home, "GRANT") == files_holding(home, "LITERAL") == list(workspace.iterdir()) == []


def test_a_saved_key_goes_to_its_vendor_without_replacing_one(cli):
    cli("login", "groq", "--key-stdin", "--no-verify", input="the-key-in-use")
    write(
        {".pi/agent/auth.json": {id: {"type": "api_key", "key": KEY} for id in ("groq", "zai", "together")}}
    )
    cli("providers", "import", "pi", "--yes")
    assert (sent_key("groq/m"), sent_key("groq-2/m")) == ("the-key-in-use", KEY)
    assert [route(f"{id}/m").vendor for id in ("zai", "together")] == ["zai-coding-plan", "togetherai"]


def test_a_variable_renames_only_a_provider_that_would_take_its_preset_elsewhere(cli, monkeypatch):
    for variable in ("GROQ_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable, "from-the-shell")
    relay = {"anthropic": {"baseUrl": URL, "apiKey": KEY}}
    saved = {"groq": {"type": "api_key", "key": KEY}}
    write({".pi/agent/models.json": {"providers": relay}, ".pi/agent/auth.json": saved})
    imported = cli("providers", "import", "pi", "--yes", "--json").json
    assert [(row["id"], row["api"]) for row in imported] == [
        ("anthropic-2", "anthropic_messages"),
        ("groq", "chat_completions"),
    ]
    assert cli("providers", "import", "pi", "--yes", "--json").json == []


@pytest.mark.parametrize(
    ("source", "files"),
    [
        (
            "claude-code",
            {
                ".claude/settings.json": {
                    "env": {"ANTHROPIC_AUTH_TOKEN": "sk-ant-oat1", "ANTHROPIC_API_KEY": KEY}
                }
            },
        ),
        ("codex", {".codex/config.toml": CODEX + f'http_headers.Authorization = "Bearer {KEY}"'}),
        (
            "pi",
            {
                ".pi/agent/models.json": {"providers": {"demo": PI}},
                ".pi/agent/auth.json": {"demo": {"type": "api_key", "key": "!pass demo"}},
            },
        ),
        (
            "opencode",
            {
                ".config/opencode/opencode.json": {"provider": {"groq": {"options": {"apiKey": "{file:k}"}}}},
                ".config/opencode/k": f"{KEY}\n",
            },
        ),
        (
            "cc-switch",
            {
                ".cc-switch/cc-switch.db": (
                    "providers(app_type, name, settings_config)",
                    [("claude", "broken", "{"), ("claude", "sound", json.dumps(CLAUDE).encode())],
                )
            },
        ),
    ],
)
def test_the_usable_key_is_found_beside_what_is_not(cli, home, source, files):
    write(files)
    [row] = cli("providers", "import", source, "--yes", "--json").json
    assert (row["has_secret"], files_holding(home, KEY)) == (True, ["credentials.json"])


@pytest.mark.parametrize(
    ("source", "file", "content", "field"),
    [
        (
            "codex",
            ".codex/config.toml",
            f'[model_providers.a]\nbase_url = ["{URL}"]',
            "model_providers.a.base_url",
        ),
        ("codex", ".codex/config.toml", f'[[model_providers.a]]\nbase_url = "{URL}"', "model_providers.a"),
        (
            "opencode",
            ".config/opencode/opencode.json",
            {"provider": {"openai": {"options": {"baseURL": {"url": URL}, "apiKey": KEY}}}},
            "provider.openai.options.baseURL",
        ),
        ("pi", ".pi/agent/models.json", {"providers": {"a": PI | {"models": ["big"]}}}, "providers.a.models"),
        (
            "claude-code",
            ".claude/settings.json",
            {"env": {"ANTHROPIC_BASE_URL": [URL], "ANTHROPIC_API_KEY": KEY}},
            "env.ANTHROPIC_BASE_URL",
        ),
    ],
)
def test_a_field_of_the_wrong_type_is_named_and_its_key_goes_to_no_other_host(
    cli, source, file, content, field
):
    write({file: content})
    assert f"{file}: {field}: Expected" in cli("providers", "import", source, "--yes", status=2).err
    assert not load_settings().providers


def test_what_cannot_work_yet_does_not_become_the_default(cli):
    write({".claude/settings.json": {"env": {"ANTHROPIC_AUTH_TOKEN": "sk-ant-oat1"}}})
    assert "subscription token" in cli("providers", "import", "claude-code", "--yes").err
    write({".codex/config.toml": CODEX + 'env_key = "UNSET"'})
    cli("providers", "import", "codex", "--yes")
    assert (list(load_settings().providers), load_settings().model) == (["demo"], None)


def test_an_export_recreates_the_providers_without_their_keys(cli, add, server, workspace, monkeypatch):
    serve_models(server, "m")
    add("one", "--header", "X-Team: tools")
    add("two", key="a-second-key")
    cli("models", "set", "one/m", "--price", "1,2")
    cli("models", "set", "deepseek/deepseek-flash", "--hidden")
    cli("models", "set", "azure/mine", "--images")
    cli("models", "use", "groq/m")
    add("qwen", "--key-env", "MINE", key="a-third-key")
    before = load_settings()
    (workspace / "export.toml").write_text(cli("providers", "export").out)
    monkeypatch.setenv("TOH_HOME", str(workspace / "elsewhere"))
    assert "toh login two" in cli("providers", "import", "export.toml", "--yes").err
    cli("providers", "import", "-", "--yes", input=(workspace / "export.toml").read_text())
    assert load_settings() == before


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("pi", {}),
        ("pi", {".pi/agent/models.json": {"providers": {"demo": PI}}, ".pi/agent/auth.json": "{"}),
        ("codex", {".codex/config.toml": "model ="}),
        ("~/x.json", {}),
        ("~/x.json", {"x.json": {"version": 2, "providers": {}}}),
        ("~/x.json", {"x.json": {"version": 1, "providers": {"a": {"base_url": URL}, "b": {"base_url": 5}}}}),
    ],
)
def test_a_failed_import_changes_nothing(cli, home, source, files):
    write(files)
    cli("providers", "import", source, "--yes", status=2)
    assert list(home.iterdir()) == []


def test_keys_are_taken_back_when_the_settings_cannot_be_written(cli, home, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    write(SOURCES["pi"][2])
    monkeypatch.setattr("toh_cli.config.editing.write_atomically", full_disk)
    cli("providers", "import", "pi", "--yes", status=1)
    assert files_holding(home, KEY) == []
