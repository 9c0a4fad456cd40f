import asyncio

import pytest
from support.chat import call, calls, says
from support.program import KEY
from support.providers import files_holding, route, sent_key, serve_models
from support.server import Server, json_reply, refusal
from support.tools import make_files

from toh_cli.config.settings import load_settings
from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.secrets import Secret
from toh_cli.core.storage import locked
from toh_cli.manage.endpoints import LocalEndpoint, find_local_servers
from toh_cli.manage.providers import add_provider, draft_provider, suggested_name


@pytest.mark.parametrize("path", ["/v1", "/v1/", "/v1/chat/completions", "/v1/models", "", "/"])
def test_a_url_as_people_paste_it_and_a_key_are_enough(add, server, path):
    serve_models(server, {"id": "coder", "context_length": 4000}, "other", key=KEY)
    add("work", path=path)
    found = route(load_settings().model)
    assert (found.base_url, found.model.id, found.model.context_window) == (f"{server.url}/v1", "coder", 4000)
    assert sent_key("work/coder") == KEY


def test_the_provider_is_saved_when_its_models_cannot_be_listed(add, server):
    said = add("work", "--model", "mine", path="/api").err
    assert "could not be listed" in said
    assert ". Any id works" in said
    assert (load_settings().model, route("work/mine").base_url) == ("work/mine", f"{server.url}/api")


def test_an_edit_blames_the_host_for_a_missing_key_only_when_it_changed(add, cli):
    add("work")
    assert "only the host" in cli("providers", "edit", "work", "--base-url", "http://127.0.0.1:1/v1").err
    cli("providers", "edit", "work", "--auth", "none")
    assert "work now needs a key. Run" in cli("providers", "edit", "work", "--auth", "bearer").err


async def test_a_checked_add_saves_nothing_for_a_refused_key(client, server):
    serve_models(server, "m", key=KEY)
    draft = draft_provider("work", {"base_url": server.url})
    with pytest.raises(TohError, match="401"):
        await add_provider(client, draft, Secret("a-wrong-key"), verify=True)
    assert load_settings().providers == {}
    await add_provider(client, draft, Secret(KEY), verify=True)
    assert load_settings().model == "work/m"


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"vendor": "groq"}, "groq"),
        ({"vendor": "deepseek"}, "deepseek-2"),
        ({"base_url": "https://llm.example.com:8443/v1"}, "example"),
        ({"base_url": "http://127.0.0.1:1"}, "local"),
    ],
)
def test_a_suggested_name_is_free(server, fields, name):
    assert suggested_name(fields) == name


def test_a_second_account_has_its_own_key_and_leaves_the_default(add, server):
    serve_models(server, "m")
    add("one", "--vendor", "deepseek", key="the-first-key")
    add("two", "--vendor", "deepseek", key="the-second-key")
    assert [sent_key(f"{name}/m") for name in ("one", "two")] == ["the-first-key", "the-second-key"]
    assert load_settings().model == "one/m"
    assert not any(KEY in str(request.headers) for request in server.received)


def test_a_local_server_is_recognised_and_keeps_its_key(add, server):
    serve_models(server, {"id": "m", "owned_by": "library"})
    add("box")
    assert (route("box/m").window_from, sent_key("box/m")) == ("ollama", KEY)


async def test_looking_for_local_servers_finds_those_that_list_models(client, server):
    serve_models(server, {"id": "m", "owned_by": "llamacpp"})
    with Server() as web_app:
        found = await find_local_servers(client, [f"{web_app.url}/v1", f"{server.url}/v1"])
    assert found == [LocalEndpoint("llama.cpp", f"{server.url}/v1", ["m"])]


@pytest.mark.parametrize(
    "options",
    [
        "a/b --base-url URL --auth none",
        "taken --base-url URL --auth none",
        "new --base-url URL --auth none --name TAKEN",
        "new --auth none",
        "new --base-url URL",
        "new --base-url ftp://127.0.0.1 --auth none",
        "new --base-url URL --auth none --key-stdin",
        "new --base-url URL --auth none --vendor nobody",
        "new --base-url URL --auth none --model=",
        "new --base-url URL --auth custom_headers",
        "new --base-url URL --auth none --header no-colon",
        f"new --base-url URL --auth none --header X-Api-Key:{KEY}",
        f"new --base-url URL --key-env {KEY}",
        "new --base-url URL --key-env a3f9c2d84be1477f9d02c55e6b7a1c90",
        f"new {KEY} --base-url URL",
    ],
)
def test_a_bad_provider_changes_nothing(cli, server, home, configure, options):
    before = '[providers.taken]\nbase_url = "http://127.0.0.1:1"\n'
    configure(before)
    cli("providers", "add", *options.replace("URL", server.url).split(), input=KEY, status=2)
    assert ((home / "config.toml").read_text(), files_holding(home, KEY), server.received) == (before, [], [])


@pytest.mark.parametrize(
    "layout",
    [
        '[providers.gw]\nbase_url = "http://127.0.0.1:1"\nheaders = { X-A = "1" }\n'
        "[chat]\n[providers.gw.models.m]",
        '[providers]\ngw = { base_url = "http://127.0.0.1:1", headers = { X-A = "1" } }',
        'providers.gw.base_url = "http://127.0.0.1:1"\nproviders.gw.headers.X-A = "1"',
    ],
)
def test_edits_fit_into_any_layout_and_keep_comments(cli, add, configure, home, layout):
    configure(f"# mine\n{layout}\n")
    cli(
        "providers",
        "edit",
        "gw",
        "--header",
        "x-a:",
        "--header",
        "X-B: 2",
        "--key-env",
        "K",
        "--model",
        "a.b/c",
    )
    cli("models", "set", "gw/m", "--price", "1,2")
    add("other", "--model", "m")
    settings = load_settings()
    row = settings.providers["gw"]
    assert (row.headers, row.key_env, set(row.models)) == ({"X-B": "2"}, "K", {"m", "a.b/c"})
    assert (settings.model, row.models["m"].price.output) == ("other/m", 2)
    cli("providers", "remove", "gw", "--yes")
    assert list(load_settings().providers) == ["other"]
    assert "# mine" in (home / "config.toml").read_text()


def test_a_comment_stays_above_its_table(cli, configure, home):
    configure('[providers.groq]\nname = "G"\n\n# A\n[providers.xai.models.m]\n\n# B\n[chat]\n')
    cli("providers", "edit", "groq", "--key-env", "K", "--model", "m")
    cli("models", "set", "xai/m", "--images")
    assert "\n\n# A\n[providers.xai.models.m]\nimages = true\n" in (home / "config.toml").read_text()
    cli("providers", "remove", "xai", "--yes")
    cli("providers", "remove", "groq", "--yes")
    assert (home / "config.toml").read_text().split() == ["#", "A", "#", "B", "[chat]"]


def test_a_new_provider_does_not_replace_the_key_of_a_preset(add, cli):
    cli("login", "groq", "--key-stdin", "--no-verify", input="the-key-in-use")
    add("groq", status=2)
    assert sent_key("groq/m") == "the-key-in-use"


def test_a_vendor_without_a_published_url_still_lends_its_facts(add, cli):
    add("deepinfra", "--model", "mine")
    assert load_settings().model == "deepinfra/mine"
    assert "bundled" in {model["source"] for model in cli("models", "--provider", "deepinfra", "--json").json}


def test_a_403_for_an_unknown_path_does_not_hide_a_missing_version(add, server):
    server.respond = lambda r: json_reply({"data": ["m"]}) if r.path == "/v1/models" else refusal(403, "no")
    add("work", path="")
    assert route(load_settings().model).base_url == f"{server.url}/v1"


def test_bedrock_is_listed_with_signed_requests(cli, server, monkeypatch):
    for name, value in {
        "ACCESS_KEY_ID": "AKID",
        "SECRET_ACCESS_KEY": KEY,
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    model = {"modelId": "m", "responseStreamingSupported": True, "inferenceTypesSupported": ["ON_DEMAND"]}
    pages = {
        "/foundation-models": {"modelSummaries": [model, {"modelId": "provisioned"}]},
        "/inference-profiles": {"nextToken": "a+b"},
        "/inference-profiles?nextToken=a%2Bb": {
            "inferenceProfileSummaries": [{"inferenceProfileId": "us.n"}]
        },
    }
    server.respond = lambda request: json_reply(pages[request.path])
    options = f"--base-url {server.url} --api bedrock_converse --auth aws_sdk_default"
    cli("providers", "add", "aws", *options.split())
    assert [model["id"] for model in cli("models", "--provider", "aws", "--json").json] == ["m", "us.n"]
    assert all("/bedrock/aws4_request" in request.headers["authorization"] for request in server.received)


def test_a_moved_provider_loses_its_key_and_its_list(cli, add, server):
    serve_models(server, "m", "n")
    add("work")
    cli("providers", "edit", "work", "--base-url", f"{server.url}/other/v1")
    assert sent_key("work/m") == KEY
    assert "toh login work" in cli("providers", "edit", "work", "--base-url", "http://127.0.0.1:1").err
    assert cli("providers", "show", "work", "--json").json["has_secret"] is False
    assert [model["id"] for model in cli("models", "--provider", "work", "--json").json] == ["m"]


def test_removing_asks_first_and_leaves_nothing(cli, add, server, home):
    serve_models(server, "m")
    add("work")
    cli("providers", "remove", "work", status=2)
    assert "work" in cli("providers", "list").out
    cli("providers", "remove", "work", "--yes")
    assert (load_settings().model, files_holding(home, KEY), files_holding(home, server.url)) == (
        None,
        [],
        [],
    )


def test_a_preset_can_be_turned_off_and_on(cli, server):
    cli("providers", "disable", "deepseek")
    assert {model["provider"] for model in cli("models", "--json").json} == {"deepseek-official"}
    cli("providers", "enable", "deepseek")
    assert load_settings().providers == {}


def statuses(result):
    return " ".join(step["status"] for step in result["steps"])


def test_the_smoke_test_can_prove_a_tool_call(cli, add, server):
    serve_models(server, "m")
    add("work")
    result = cli("providers", "test", "work", "--json").json
    assert (result["ok"], result["error"], result["tier"], statuses(result)) == (
        True,
        None,
        "limited",
        "ok ok ok ok",
    )
    assert "tool calls are untried. `toh providers test work --tools`" in cli("providers", "test", "work").out
    assert "made no valid tool call" in cli("providers", "test", "work", "--tools", status=1).out
    server.play(says("ok"), calls(call("get_time", city="Oslo")))
    result = cli("providers", "test", "work", "--tools", "--json").json
    assert (result["tier"], statuses(result)) == ("standard", "ok ok skipped ok ok")


@pytest.mark.parametrize("model", [[], ["--model", "m"]])
@pytest.mark.parametrize(
    ("answer", "status", "steps"),
    [
        (refusal(401, f"bad {KEY}"), 3, "ok failed skipped skipped"),
        (refusal(503, "busy"), 5, "ok skipped skipped failed"),
    ],
)
def test_the_smoke_test_blames_the_right_step(cli, add, server, model, answer, status, steps):
    add("work")
    server.respond = lambda _: answer
    result = cli("providers", "test", "work", *model, "--json", status=status).json
    assert (result["ok"], statuses(result), len(server.posts)) == (False, steps, len(model) // 2)


def test_the_doctor_reports_without_secrets(cli, server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://me:hunter2@127.0.0.1:1")
    balance = {"is_available": True, "balance_infos": [{"currency": "USD", "total_balance": "5.00"}]}
    server.respond = lambda _: json_reply(balance)
    said = cli("doctor").out
    assert all(
        fact in said
        for fact in ("$DEEPSEEK_API_KEY", "keyring", "ALL_PROXY", "catalog", "sandbox", "5.00 USD")
    )
    assert ("hunter2" in said, [request.path for request in server.received]) == (False, ["/user/balance"])
    server.respond = lambda _: refusal(401, f"bad {KEY}")
    assert cli("doctor", "--json", status=3).json["ok"] is False


def test_the_doctor_warns_of_a_data_folder_that_cannot_be_written(cli, server, workspace, monkeypatch):
    server.respond = lambda _: refusal(404, "no balance")
    (workspace / "file").touch()
    monkeypatch.setenv("TOH_HOME", str(workspace / "file/toh"))
    assert f"Cannot write {workspace}/file/toh" in cli("doctor", status=2).out


def test_the_doctor_tries_each_fallback(cli, configure, server):
    server.respond = lambda _: refusal(404, "no balance")
    configure('fallback_model = ["deepseek/deepseek-v4-pro", "sonnet", "groq/without-a-key"]')
    checks = cli("doctor", "--json").json["checks"]
    assert [each["status"] for each in checks if each["name"] == "fallback"] == ["ok", "warning", "warning"]


def test_the_doctor_goes_on_past_broken_settings(cli, configure):
    configure("model = ")
    checks = {check["name"]: check["status"] for check in cli("doctor", "--json", status=2).json["checks"]}
    assert (checks["settings"], checks["catalog"]) == ("failed", "ok")


def test_a_header_that_holds_a_known_key_is_refused_whatever_its_shape(cli, add, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "plain-words-only")
    header = ("--header", "X-Team: plain-words-only")
    add("work")
    for command in (("edit", "work"), ("add", "other", "--base-url", server.url, "--auth", "none")):
        assert "X-Team holds a key" in cli("providers", *command, *header, status=2).err
    new_key = ("--header", "X-Team: other-plain-words", "--key-stdin")
    refused = cli("providers", "edit", "work", *new_key, input="other-plain-words", status=2)
    assert "X-Team holds a key" in refused.err
    assert {id: table.headers for id, table in load_settings().providers.items()} == {"work": {}}


async def test_waiting_for_the_settings_lock_does_not_block_the_event_loop(client, server):
    serve_models(server, "m", key=KEY)
    draft = draft_provider("work", {"base_url": server.url})
    with locked(paths.settings_file()):
        adding = asyncio.ensure_future(add_provider(client, draft, Secret(KEY), verify=True))
        await asyncio.sleep(0.3)
        assert not adding.done()
    await adding
    assert load_settings().model == "work/m"


def test_doctor_lists_the_set_up_with_what_it_ignores(cli, workspace):
    (workspace / ".git").write_text("gitdir: elsewhere")
    make_files(workspace, {"web/AGENTS.md": "Tabs.", ".claude/commands/c.md": "---\neffort: low\n---\n!`ls`"})
    items = [(each["path"], each["state"], each["ignored"]) for each in cli("doctor", "--json").json["items"]]
    assert items == [
        (f"{workspace}/web/AGENTS.md", "loaded", []),
        (f"{workspace}/.claude/commands/c.md", "untrusted", ["effort"]),
    ]
    assert "waiting for trust: what it runs or allows; ignores effort" in cli("doctor").out
