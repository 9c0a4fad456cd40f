import asyncio
import socket
import time
from urllib.parse import urlsplit

import pytest
from support.accounts import ISSUED_ID, Vendor, approve, form_of, oauth_error, query_of, signed_in
from support.providers import files_holding
from support.server import Reply, json_reply, refusal

from toh_cli.config.credentials import stored_keys
from toh_cli.config.settings import load_settings
from toh_cli.core.errors import TohError
from toh_cli.manage.login import log_out, provider_for_login, provider_for_sign_in, sign_in
from toh_cli.manage.models import describe_provider
from toh_cli.manage.providers import add_provider, draft_provider, edit_provider, remove_provider
from toh_cli.providers import oauth


async def fails(client, home, saying, provider="chatgpt", **options):
    before = (home / "config.toml").read_text(), stored_keys()
    with pytest.raises(TohError, match=saying) as raised:
        await signed_in(client, provider, **options)
    assert (raised.value.reason, raised.value.failure.hint[:19]) == ("SIGN_IN_FAILED", "Nothing was changed")
    assert ((home / "config.toml").read_text(), stored_keys()) == before


async def test_the_first_chatgpt_sign_in_registers_toh_and_later_ones_reuse_that(vendor, client):
    notes = await signed_in(client, "openai")
    first = vendor.asked
    assert notes[0] == "chatgpt is signed in as me@example.com."
    assert load_settings().model == "chatgpt/gpt-6.1-sol"
    assert (first["client_id"], first["agent_name_hint"]) == ("dynamic_agent_client", "toh")
    exchange = form_of(vendor.sent_to("/token")[0])
    assert (exchange["client_id"], exchange["redirect_uri"]) == (ISSUED_ID, first["redirect_uri"])
    assert first["redirect_uri"].startswith("http://127.0.0.1:")

    await log_out(client, load_settings(), "openai")
    vendor.answer = {"client_id": None}
    await signed_in(client)
    assert (vendor.asked["client_id"], vendor.asked.get("agent_name_hint")) == (ISSUED_ID, None)
    assert vendor.asked["ext_agent_host_id"] == first["ext_agent_host_id"]
    assert all(vendor.asked[name] != first[name] for name in ("state", "nonce", "code_challenge"))


async def test_another_account_is_refused_until_the_provider_is_removed(plan, client, home):
    plan.answer = {"client_id": "oaiapp_other"}
    with pytest.raises(TohError, match="not the account"):
        await signed_in(client)
    await remove_provider(client, "chatgpt")
    assert plan.sent_to("/revoke")
    plan.configure(home)
    await signed_in(client)
    assert stored_keys()["chatgpt"].grant.client_id == "oaiapp_other"


@pytest.mark.parametrize(
    ("answer", "saying"),
    [
        ({"state": "another"}, "wrong `state`"),
        ({"state": None, "error": "access_denied"}, "wrong `state`"),
        ({"code": None, "error": "access_denied"}, "declined"),
        ({"code": None}, "no code"),
        ({"client_id": None}, "did not register"),
    ],
)
async def test_a_bad_answer_from_the_browser_is_never_exchanged(vendor, client, home, answer, saying):
    vendor.answer = answer
    await fails(client, home, saying)
    assert not vendor.sent_to("/token")


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"signer": "another"}, "Signature"),
        ({"claims": {"iss": "https://example.com"}}, "issuer"),
        ({"claims": {"aud": "another"}}, "Audience"),
        ({"claims": {"exp": 1}}, "expired"),
        ({"claims": {"nonce": "another"}}, "nonce"),
        ({"tokens": {"id_token": None}}, "ID token is not valid"),
        ({"tokens": {"scope": "openid"}}, "did not allow"),
        ({"token_replies": [oauth_error("invalid_grant")]}, "Free account"),
        ({"token_replies": [Reply([b"<html>"])]}, "not in the expected form"),
    ],
)
async def test_tokens_that_do_not_verify_leave_the_earlier_sign_in(plan, client, home, change, saying):
    vars(plan).update(change)
    await fails(client, home, saying)


async def test_a_pasted_address_does_what_the_browser_would(vendor, client):
    async def paste(invitation):
        for slip in ("yes", invitation.url, "http://["):
            with pytest.raises(TohError, match="not the address"):
                invitation.paste(slip)
        invitation.paste(f" '{vendor.return_address(invitation.url)}'\r\n")

    await signed_in(client, act=paste)
    assert describe_provider(load_settings(), "chatgpt").account == "me@example.com"


async def test_openrouter_gives_a_key_and_only_its_secret_path_ends_the_wait(vendor, client, home):
    async def stray_then_approve(invitation):
        callback = urlsplit(query_of(invitation.url)["callback_url"])
        _, silent = await asyncio.open_connection(callback.hostname, callback.port)
        for path in ("/favicon.ico", "/callback/guess?code=planted"):
            assert (await approve(f"http://{callback.netloc}{path}")).status_code == 404
        assert (await approve(invitation.url)).status_code == 200
        silent.close()

    await signed_in(client, "openrouter", stray_then_approve)
    info = describe_provider(load_settings(), "openrouter")
    assert (info.account, info.auth, info.has_secret, info.has_oauth) == ("user_42", "bearer", True, False)
    assert "stays valid" in (await log_out(client, load_settings(), "openrouter"))[1]
    assert not files_holding(home, vendor.access)


async def test_a_busy_port_is_reported_before_the_browser_opens(vendor, client, home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        vendor.configure(home, f"oauth_port = {taken.getsockname()[1]}")
        await fails(client, home, "Cannot listen on port .*in use")
    assert not vendor.server.received


async def test_an_abandoned_sign_in_ends_and_frees_its_port(vendor, client, home, monkeypatch):
    shown = asyncio.Queue()
    waiting = asyncio.create_task(
        sign_in(client, provider_for_sign_in(load_settings(), "chatgpt"), shown.put_nowait)
    )
    port = urlsplit(query_of((await shown.get()).url)["redirect_uri"]).port
    waiting.cancel()
    await asyncio.wait([waiting])
    vendor.configure(home, f"oauth_port = {port}")
    monkeypatch.setattr(oauth, "CONSENT_TIMEOUT", 0.01)
    await fails(client, home, "not finished", act=lambda _: asyncio.sleep(0))


async def test_the_device_flow_waits_and_slows_down_as_told(vendor, client):
    async def read_code(invitation):
        assert (invitation.code, invitation.paste) == ("WDJB-MJHT", None)

    pending = "authorization_pending"
    vendor.token_replies = [
        oauth_error(pending, 200),
        oauth_error(pending),
        json_reply({"error": "slow_down", "interval": 0.15}),
    ]
    started = time.monotonic()
    notes = await signed_in(client, "github-copilot", read_code)
    assert time.monotonic() - started >= 0.15
    assert notes[0] == "github-copilot is signed in as octo."
    assert form_of(vendor.sent_to("/device/code")[0]) == {"client_id": "Ov23own", "scope": "read:user"}
    assert describe_provider(load_settings(), "github-copilot").has_oauth


@pytest.mark.parametrize(
    ("reply", "saying"),
    [
        (oauth_error("access_denied", 200), "declined"),
        (oauth_error("expired_token", 200), "not finished"),
        (refusal(502, "down"), "answered 502"),
    ],
)
async def test_a_device_flow_that_fails_changes_nothing(vendor, client, home, reply, saying):
    vendor.token_replies = [reply]
    await fails(client, home, saying, "github-copilot")


@pytest.mark.parametrize(
    ("provider", "saying"),
    [("anthropic", "only in its own apps"), ("xai", "no new apps"), ("groq", "no sign-in")],
)
def test_a_vendor_without_sign_in_says_why_and_offers_the_key(provider, saying):
    with pytest.raises(TohError, match=saying) as raised:
        provider_for_sign_in(load_settings(), provider)
    assert f"toh login {provider}`" in raised.value.failure.hint


async def test_copilot_needs_the_users_own_app_and_remembers_it(server, client, home):
    Vendor(server).configure(home)
    await edit_provider("github-copilot", {"oauth_client_id": None})
    with pytest.raises(TohError, match="app of your own"):
        await signed_in(client, "github-copilot")
    assert not server.received
    await sign_in(
        client, provider_for_sign_in(load_settings(), "github-copilot", " Ov23typed "), lambda _: None
    )
    assert load_settings().providers["github-copilot"].oauth_client_id == "Ov23typed"


async def test_a_second_account_is_a_provider_of_its_own_and_takes_no_key(plan, client):
    fields = {"vendor": "chatgpt", "base_url": f"{plan.url}/v1", "oauth_url": plan.url}
    added = await add_provider(client, draft_provider("team", fields))
    assert list(map(str, added)) == ["Added team.", "Sign in with `toh login team --account`."]
    with pytest.raises(TohError, match="takes no key"):
        provider_for_login(load_settings(), "team")
    await signed_in(client, "team")
    assert plan.asked["client_id"] == "dynamic_agent_client"
    assert stored_keys().keys() == {"chatgpt", "team"}
