import json
import stat

import keyring
import pytest
from keyring.backends import null
from support.program import KEY, toh
from support.providers import files_holding, sent_key, serve_models
from support.server import json_reply, refusal
from support.streams import responses

from toh_cli.config import credentials
from toh_cli.config.credentials import stored_keys
from toh_cli.config.settings import load_settings
from toh_cli.core.errors import TohError


@pytest.fixture
def login(cli, server, monkeypatch):
    monkeypatch.delenv("DEEPSEEK_API_KEY")
    serve_models(server, "deepseek-flash", path="/models", key=KEY)
    return lambda *options, key=KEY, **expected: cli(
        "login", "deepseek", "--key-stdin", *options, input=key, **expected
    )


def test_without_a_keyring_a_private_file_is_used_and_named(login, cli, home):
    assert "credentials.json" in login(key=f"\ufeff {KEY}\r\n").err
    assert files_holding(home, KEY) == ["credentials.json"]
    assert stat.S_IMODE((home / "credentials.json").stat().st_mode) == 0o600
    assert sent_key("deepseek/m") == sent_key("deepseek-official/m") == KEY
    assert load_settings().model == "deepseek/deepseek-flash"
    cli("logout", "deepseek-official")
    assert files_holding(home, KEY) == []


def test_a_keyring_holds_only_the_latest_key(login, cli, home, os_keyring):
    login("--no-verify", key="an-older-key")
    login()
    assert (list(os_keyring.passwords.values()), files_holding(home, KEY)) == ([KEY], [])
    assert sent_key("deepseek/m") == KEY
    cli("logout", "deepseek")
    assert os_keyring.passwords == {}


def test_a_variable_leaves_the_keyring_untouched(login, os_keyring, monkeypatch):
    login()
    monkeypatch.setenv("DEEPSEEK_API_KEY", "from-the-variable")
    reads = os_keyring.reads
    assert (sent_key("deepseek/m"), os_keyring.reads) == ("from-the-variable", reads)


def test_a_silent_keyring_is_given_up_on(login, cli, os_keyring, monkeypatch):
    login()
    monkeypatch.setattr(credentials, "KEYRING_TIME_LIMIT", 0.05)
    monkeypatch.setattr(credentials, "_unanswered", [])
    os_keyring.answering.clear()
    with pytest.raises(TohError, match="did not answer"):
        sent_key("deepseek/m")
    assert "still in the keyring" in cli("logout", "deepseek", status=1).err
    assert "did not answer" in login().err
    assert sent_key("deepseek/m") == KEY


def test_a_keyring_that_keeps_nothing_is_not_believed(login, os_keyring):
    keyring.set_keyring(null.Keyring())
    login()
    assert sent_key("deepseek/m") == KEY


async def test_the_null_keyring_is_not_named_as_one_in_use(os_keyring):
    keyring.set_keyring(null.Keyring())
    with pytest.raises(credentials.KeyringUnavailable, match="turned off"):
        await credentials.keyring_name()


def test_a_keyring_that_hangs_on_import_does_not_keep_toh_from_exiting(login, workspace, monkeypatch):
    (workspace / "stuck.py").write_text("import time\ntime.sleep(300)")
    (workspace / "sitecustomize.py").write_text(
        "from toh_cli.config import credentials\ncredentials.KEYRING_TIME_LIMIT = 0.3"
    )
    monkeypatch.setenv("PYTHONPATH", str(workspace))
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "stuck.Keyring")
    assert "did not answer" in toh("login", "deepseek", "--key-stdin", input=KEY).stderr


@pytest.mark.parametrize("key", ["sk-a-wrong-key", "", "two words", "x" * 20_000], ids=len)
def test_a_bad_key_replaces_nothing(login, key):
    login()
    said = login(key=key, status=3).err
    assert not key or key not in said
    assert sent_key("deepseek/m") == KEY


def test_a_key_that_cannot_be_checked_is_stored_only_on_request(login, server, home):
    server.respond = lambda _: refusal(503, "down")
    assert "--no-verify" in login(status=5).err
    assert files_holding(home, KEY) == []
    server.received.clear()
    login("--no-verify")
    assert (sent_key("deepseek/m"), server.received) == (KEY, [])


def test_a_public_model_list_proves_nothing(cli, server, configure):
    configure(f'[providers.openrouter]\nbase_url = "{server.url}"')
    server.respond = lambda r: (
        json_reply({"data": [{"id": "m"}]}) if r.method == "GET" else refusal(401, "no")
    )
    cli("login", "openrouter", "--key-stdin", input=KEY, status=3)
    assert not stored_keys()


def test_a_key_that_may_not_list_models_is_tried_on_one(login, server):
    server.respond = lambda r: refusal(403, "no scope") if r.method == "GET" else responses("ok")
    login()
    server.respond = lambda _: refusal(403, "no")
    login(key="another-key", status=3)
    assert sent_key("deepseek/m") == KEY


def test_only_the_variable_for_one_run_takes_a_stored_key_elsewhere(login, configure, monkeypatch):
    login()
    monkeypatch.setenv("DEEPSEEK_BASE_URL", "http://127.0.0.1:2")
    assert sent_key("deepseek/m") == KEY
    configure('[providers.deepseek]\nbase_url = "http://127.0.0.1:2"')
    with pytest.raises(TohError, match="was stored for"):
        sent_key("deepseek/m")


@pytest.mark.parametrize(
    "words", [["sk-typed-as-an-argument"], ["deepseek", "typed-as-an-argument"], ["--key-stdin"]]
)
def test_a_key_is_never_an_argument_and_never_goes_to_a_guess(cli, server, words):
    assert "typed-as-an-argument" not in cli("login", *words, input=KEY, status=2).err
    assert server.received == []


@pytest.mark.parametrize("content", ['{"version": 1, "entr', json.dumps({"version": 2, "entries": 5})])
def test_a_store_that_cannot_be_read_is_left_alone(login, home, content):
    (home / "credentials.json").write_text(content)
    assert "credentials.json" in login(status=1).err
    assert (home / "credentials.json").read_text() == content


@pytest.mark.parametrize(
    ("id", "served", "default"),
    [
        ("baichuan", [], None),
        ("yi", ["yi-lightning"], "yi/yi-lightning"),
        ("lilac", ["zai-org/glm-5.2"], "lilac/zai-org/glm-5.2"),  # The catalog calls it deprecated.
        ("tokenrouter", ["z-ai/glm-5.3-free"], None),
    ],
)
def test_a_first_login_sets_a_default_or_says_how_to(login, cli, server, configure, id, served, default):
    configure(f'providers.{id}.base_url = "{server.url}/v1"')
    serve_models(server, *served)
    said, how = cli("login", id, "--key-stdin", input=KEY).err, f"toh models use {id}/MODEL"
    assert (load_settings().model, how in said) == (default, not default)
    assert default or how in cli("hello", status=2).err
