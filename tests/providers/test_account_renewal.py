import asyncio
import logging
import threading
import time

import pytest
from filelock import FileLock
from support.accounts import ISSUED_ID, expire, form_of, oauth_error, signed_in
from support.agent import turn
from support.program import toh
from support.providers import files_holding, route
from support.server import Reply, Server, refusal
from support.waiting import until

from toh_cli.config.credentials import credentials_file, sign_in_file, stored_keys
from toh_cli.config.settings import load_settings
from toh_cli.core.errors import TohError
from toh_cli.manage.login import log_out
from toh_cli.manage.providers import edit_provider
from toh_cli.providers import oauth
from toh_cli.providers.auth import request_headers

MODEL = "chatgpt/gpt-6.1-sol"


async def token(client, model=MODEL):
    return (await request_headers(client, route(model)))["authorization"].removeprefix("Bearer ")


def throttled(seconds=None, name="rate_limited"):
    return oauth_error(name, 429, seconds and {"retry-after": str(seconds)})


async def test_a_token_is_refreshed_only_when_due_and_once_for_all_who_wait(plan, client):
    first_access, first_refresh = plan.access, plan.refresh
    assert await token(client) == first_access
    expire()
    assert set(await asyncio.gather(*(token(client) for _ in range(5)))) == {plan.access} != {first_access}
    form = {"grant_type": "refresh_token", "client_id": ISSUED_ID, "resource": "https://api.openai.com/v1"}
    assert plan.refreshes == [form | {"refresh_token": first_refresh}]
    assert credentials_file().stat().st_mode & 0o777 == 0o600


async def test_the_refresh_token_is_kept_when_no_new_one_comes(plan, client):
    kept, plan.tokens = plan.refresh, {"refresh_token": None}
    expire()
    await token(client)
    assert stored_keys()["chatgpt"].grant.refresh.secret.reveal() == kept


async def test_a_429_is_retried_no_sooner_than_asked(plan, client):
    expire()
    plan.token_replies, started = [throttled(0.2), throttled()], time.monotonic()
    assert await token(client) == plan.access
    assert (len(plan.refreshes), time.monotonic() - started >= 0.2) == (3, True)


@pytest.mark.parametrize(
    ("reply", "requests", "hint"),
    [
        (throttled(), 3, "Try again later"),
        (throttled(31), 1, "Try again later"),
        (throttled(name="invalid_grant"), 1, "Sign in again"),
        (oauth_error("invalid_grant"), 1, "Sign in again"),
        (oauth_error("bad_refresh_token", 200), 1, "Sign in again"),
        (refusal(503, "the server's own words"), 1, "Try again later"),
        (Reply([b'{"access_'], hang_up=True), 1, "Try again later"),
        (Reply([5]), 1, "Try again later"),
    ],
)
async def test_a_failed_refresh_is_not_replayed_and_keeps_the_credential(
    plan, monkeypatch, reply, requests, hint
):
    if reply.parts == [5]:
        monkeypatch.setattr(oauth, "TIME_LIMIT", 1)
    expire()
    before, plan.token_replies = credentials_file().read_bytes(), [reply] * 9
    error = (await turn(model=MODEL)).end.error
    assert (error.reason, len(plan.refreshes)) == ("SIGN_IN_FAILED", requests)
    assert error.hint.startswith(hint)
    assert "own words" not in error.message
    assert credentials_file().read_bytes() == before


async def test_those_who_waited_for_a_failed_refresh_do_not_replay_it(plan, client):
    expire()
    plan.token_replies = [refusal(500, "down")]
    outcomes = await asyncio.gather(*(token(client) for _ in range(4)), return_exceptions=True)
    assert ({error.reason for error in outcomes}, len(plan.refreshes)) == ({"SIGN_IN_FAILED"}, 1)
    assert await token(client) == plan.access


async def test_a_cancelled_request_still_stores_the_rotated_token(plan, client):
    expire()
    plan.delay = cancelled = threading.Event()
    asking = asyncio.create_task(token(client))
    await until(lambda: plan.refreshes)
    for _ in range(2):
        asking.cancel()
        await asyncio.sleep(0.002)
    cancelled.set()
    await asyncio.wait([asking])
    assert asking.cancelled()
    assert stored_keys()["chatgpt"].grant.refresh.secret.reveal() == plan.refresh != "refresh-token-0001"


async def test_waiting_for_the_lock_or_out_a_429_leaves_the_loop_free_and_can_be_cancelled(plan, client):
    expire()
    with FileLock(sign_in_file("chatgpt", "lock")), pytest.raises(TimeoutError):
        await asyncio.wait_for(token(client), 0.05)
    assert not plan.refreshes
    plan.token_replies = [throttled(25)]
    asking = asyncio.create_task(token(client))
    await until(lambda: plan.refreshes)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asking, 0.2)
    assert await token(client) == plan.access


async def test_a_token_refused_early_is_refreshed_once(plan):
    plan.access = "revoked-elsewhere"
    assert (await turn(model=MODEL)).reason is None
    assert len(plan.refreshes) == 1
    plan.model_replies = [refusal(401, "no")] * 9
    error = (await turn(model=MODEL)).end.error
    assert (error.reason, len(plan.refreshes)) == ("AUTH", 2)
    assert "login chatgpt --account" in error.hint


@pytest.mark.parametrize("setting", ["base_url", "oauth_url"])
async def test_a_credential_does_not_follow_its_provider_to_another_host(plan, client, setting):
    expire()
    with Server() as elsewhere:
        assert "login chatgpt --account" in str((await edit_provider("chatgpt", {setting: elsewhere.url}))[0])
        assert (await turn(model=MODEL)).reason == "MISSING_CREDENTIAL"
        await log_out(client, load_settings(), "chatgpt")
    assert (elsewhere.received, plan.refreshes, len(plan.sent_to("/revoke"))) == ([], [], 1)


async def test_a_credential_is_never_sent_as_a_key(plan, client):
    await edit_provider("chatgpt", {"auth": "bearer"})
    with pytest.raises(TohError, match="has no key"):
        await token(client)


async def test_a_refresh_token_reaches_only_the_store_and_the_token_endpoint(plan, home, caplog):
    caplog.set_level(logging.DEBUG)
    expire()
    events = await turn(model=MODEL)
    assert events.reason is None
    assert (
        files_holding(home, "refresh-token-") == files_holding(home, "access-token-") == ["credentials.json"]
    )
    assert "-token-000" not in caplog.text + repr(events) + repr(route(MODEL)) + repr(stored_keys())
    carriers = [r.path for r in plan.server.received if "refresh-token-" in f"{r.headers}{r.body}"]
    assert carriers == ["/api/accounts/oauth/token"]


async def test_a_keyring_holds_the_tokens_and_only_the_newest(vendor, client, home, os_keyring):
    await signed_in(client)
    expire()
    assert await token(client) == vendor.access
    assert sorted(os_keyring.passwords.values()) == ["access-token-0002", "refresh-token-0002"]
    assert not files_holding(home, "-token-000")
    await log_out(client, load_settings(), "chatgpt")
    assert not os_keyring.passwords


async def test_a_credential_in_the_file_is_refreshed_without_the_keyring(plan, client, os_keyring):
    expire()
    assert await token(client) == plan.access
    assert (os_keyring.passwords, os_keyring.reads) == ({}, 0)


async def test_signing_out_revokes_and_deletes(client, plan, home):
    form = {"token": plan.refresh, "token_type_hint": "refresh_token", "client_id": ISSUED_ID}
    assert await log_out(client, load_settings(), "chatgpt") == ["Signed out of chatgpt."]
    assert [form_of(request) for request in plan.sent_to("/revoke")] == [form]
    assert not files_holding(home, "-token-000")
    assert (await turn(model=None, provider="chatgpt")).end.error.hint == "Run `toh login chatgpt --account`."


async def test_signing_out_says_when_it_could_not_revoke(client, plan):
    plan.server.play(refusal(500, "down"))
    assert "could not be revoked" in (await log_out(client, load_settings(), "chatgpt"))[1]
    assert not stored_keys()


def test_a_run_that_refreshed_its_token_replays(plan):
    plan.access = "revoked-elsewhere"
    assert toh("-m", MODEL, "--record", "tape", "go").stdout == toh("--replay", "tape", "go").stdout
