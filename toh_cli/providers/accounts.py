"""A vendor's account: signing in, and keeping its token. No other module sees a refresh token."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.config import credentials
from toh_cli.config.credentials import (
    OAuthCredential,
    StoredKey,
    checked_key,
    persistent_id,
    secret_of,
    sign_in_file,
    store_key,
)
from toh_cli.core import paths
from toh_cli.core.errors import Hint, TohError, login_command, suggest
from toh_cli.core.messages import Json
from toh_cli.core.secrets import Secret
from toh_cli.core.storage import (
    LOCK_POLL,
    PRIVATE,
    acquire_lock,
    lock_error,
    read_small_text,
    write_atomically,
)
from toh_cli.core.text import one_line
from toh_cli.net.client import HttpClient
from toh_cli.providers import oauth
from toh_cli.providers.oauth import (
    Consent,
    OAuthError,
    Show,
    Tokens,
    consent_in_browser,
    consent_on_device,
    post,
    random_token,
)
from toh_cli.providers.provider import Provider, origin_of
from toh_cli.providers.route import Route

_NOT_ON_THE_PLAN = Hint(
    "Signing in again will not help.", "Use an API key, with {}.", login_command("openai")
)

# ChatGPT's error codes, without their common prefix. The HTTP status decides whether they are retried.
_PLAN_HINTS: dict[str, Hint | str] = {
    "usage_limit_exceeded": "The plan's limit is reached: see https://chatgpt.com/settings/usage.",
    "workplace_individual_usage_limit_exceeded": "An admin of your workspace sets this limit.",
    "user_not_eligible": _NOT_ON_THE_PLAN,
    "route_not_supported": _NOT_ON_THE_PLAN,
    "unsupported_capability": "A ChatGPT plan cannot use that. Leave it out, or use an API key.",
}

_LOCK_WAIT = 2 * oauth.TIME_LIMIT
_REVOKE_LIMIT = 10.0

T = TypeVar("T")


async def sign_in(client: HttpClient, provider: Provider, show: Show) -> str:
    """Stores the credential, and says where."""
    flows = {
        "chatgpt": _sign_in_to_chatgpt,
        "copilot": _sign_in_to_copilot,
        "openrouter": _sign_in_to_openrouter,
    }
    return await flows[provider.preset.sign_in or ""](client, provider, show)


def account_hint(error: TohError, provider: str) -> Hint | str | None:
    """None where the usual hint will do."""
    code = re.search(r"subscription_sharing_(\w+)", error.detail)
    if code and code[1] in _PLAN_HINTS:
        return _PLAN_HINTS[code[1]]
    return _sign_in_hint(provider) if error.reason == "AUTH" else None


async def _save_credential(
    provider: Provider, label: str, credential: OAuthCredential, tokens: Tokens
) -> str:
    """Store a new sign-in, and say where."""
    name, origin = provider.key.stored_as, origin_of(provider.base_url)
    async with credential_lock(name):
        return await _store(name, StoredKey(origin=origin, label=label), credential, tokens, try_keyring=True)


async def access_token(client: HttpClient, route: Route) -> Secret:
    """The token for one request, refreshed first if it is due."""
    entry, credential = _signed_in(route)
    due = credential.renew_at is not None and time.time() >= credential.renew_at
    if not due and (token := await secret_of(entry)):
        return token
    return await _refreshed_token(client, route, entry)


async def replace_rejected_token(client: HttpClient, route: Route, authorization: str) -> bool:
    """After a 401 for that `authorization` header, whether there is now another token to try."""
    entry, credential = _signed_in(route)
    token = await secret_of(entry)
    if token and not authorization.endswith(token.reveal()):
        return True
    return credential.refresh is not None and await _refreshed_token(client, route, entry) != token


async def revoke_credential(client: HttpClient, name: str) -> list[str]:
    """Revoke it where the vendor can, and delete it in any case. Returns what the user should be told."""
    async with credential_lock(name):
        entry, notes = credentials.stored_keys().get(name), []
        if entry and entry.grant:
            try:
                await _revoke(client, entry.grant)
            except TohError as error:
                why = f"The sign-in server answered {error.status}." if error.status else error.message
                notes.append(f"It could not be revoked, so disconnect toh in the account's settings. {why}")
        await credentials.delete_key(name)
    return notes


def _signed_in(route: Route) -> tuple[StoredKey, OAuthCredential]:
    entry = credentials.stored_keys().get(route.key.stored_as)
    message = f"{route.provider} is not signed in."
    if entry and (saved := entry.grant):
        if saved.issuer == route.key.issuer and entry.origin == route.key.origin == origin_of(route.base_url):
            return entry, saved
        message = f"{route.provider} was signed in at {saved.issuer} for {entry.origin}, but has moved."
    raise TohError("MISSING_CREDENTIAL", message, _sign_in_hint(route.provider, "Run {}."))


async def _refreshed_token(client: HttpClient, route: Route, stale: StoredKey) -> Secret:
    """A token other than that of `stale`: one that another request got meanwhile, or else a new one."""
    name = route.key.stored_as
    failures = sign_in_file(name, "failed")  # Holds the time of the last failed refresh, in any process.
    earlier_failure = read_small_text(failures)
    async with credential_lock(name):
        entry, credential = _signed_in(route)
        if entry != stale and (token := await secret_of(entry)):
            return token
        if read_small_text(failures) != earlier_failure:  # Trying now would repeat the failed request.
            raise _refresh_error(route, OAuthError("Another request has just tried, and failed."))
        refresh_token = credential.refresh and await credentials.read_secret(credential.refresh)
        if not refresh_token:
            raise _refresh_error(route, OAuthError("It has expired.", "token_expired"))
        client.redactor.add(refresh_token.reveal())
        form = {"grant_type": "refresh_token", "refresh_token": refresh_token.reveal()}
        form["client_id"] = credential.client_id
        if credential.resource:
            form["resource"] = credential.resource

        async def rotate(deadline: float) -> Secret:
            tokens = await oauth.post_once(client, credential.token_url, Tokens, deadline, data=form)
            tokens = replace(tokens, refresh_token=tokens.refresh_token or refresh_token.reveal())
            # A keyring that was silent at the sign-in must not hold up every refresh.
            await _store(name, entry, credential, tokens, try_keyring=bool(entry.account))
            return Secret(tokens.access_token.strip())

        try:
            return await oauth.retry_rate_limited(lambda deadline: _uninterrupted(rotate(deadline)))
        except OAuthError as error:
            with suppress(TohError):
                await asyncio.to_thread(write_atomically, failures, b"%d" % time.time_ns(), PRIVATE)
            raise _refresh_error(route, error) from None


def _sign_in_hint(provider: str, suggestion: str = "Sign in again with {}.") -> Hint:
    return Hint("", suggestion, login_command(provider, account=True))


def _refresh_error(route: Route, error: OAuthError) -> TohError:
    hint = _sign_in_hint(route.provider)
    if error.name not in oauth.FINAL_ERRORS:
        hint = Hint("Try again later.", "If it keeps failing, sign in again with {}.", hint.command)
    message = f"The sign-in of {route.provider} could not be refreshed. {error.message}"
    return TohError("SIGN_IN_FAILED", message, hint, status=error.status)


async def _store(
    name: str, entry: StoredKey, credential: OAuthCredential, tokens: Tokens, *, try_keyring: bool
) -> str:
    return await credentials.store_key(
        name,
        entry.origin,
        checked_key(tokens.access_token, "The access token"),
        label=entry.label,
        grant=replace(credential, renew_at=tokens.renew_at, refresh=None),
        refresh_token=Secret(tokens.refresh_token) if tokens.refresh_token else None,
        try_keyring=try_keyring,
    )


async def _revoke(client: HttpClient, credential: OAuthCredential) -> None:
    if credential.revoke_url and credential.refresh and (token := await secret_of(credential.refresh)):
        client.redactor.add(token.reveal())
        form = {"token": token.reveal(), "token_type_hint": "refresh_token"}
        form["client_id"] = credential.client_id
        await client.fetch("POST", credential.revoke_url, timeout=_REVOKE_LIMIT, data=form)


async def _uninterrupted(work: Awaitable[T]) -> T:
    """Hold a cancellation back until `work` is done: the server has already retired the old token."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError, TohError):
                await asyncio.shield(task)
        raise


@asynccontextmanager
async def credential_lock(name: str) -> AsyncIterator[None]:
    """Keep other tasks and processes away from the credential. The wait leaves the event loop running."""
    path, deadline = sign_in_file(name, "lock"), time.monotonic() + _LOCK_WAIT
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, PRIVATE), "wb") as lock:  # noqa: ASYNC230
        while not acquire_lock(lock.fileno(), 0):
            if time.monotonic() > deadline:
                raise lock_error(f"the sign-in of {name}")
            await asyncio.sleep(LOCK_POLL)
        yield


# ChatGPT. The first sign-in registers toh, as itself, for that user and workspace.

_REGISTRATION_ENTRY = "dynamic_agent_client"  # A public id for registering, which belongs to no product.
_RESOURCE = "https://api.openai.com/v1"
_PLAN_SCOPE = "chatgpt.tokens.use.direct"
_CALLBACK_PATH = "/auth/callback"  # OpenAI lets only the port vary.
_CLOCK_SKEW = 120


class _Registration(Struct):
    version: Literal[1]
    issuer: str
    client_id: str


async def _sign_in_to_chatgpt(client: HttpClient, provider: Provider, show: Show) -> str:
    issuer, name, nonce = provider.oauth_url, provider.key.stored_as, random_token()
    consent, client_id = await _ask_for_consent(provider, nonce, show)
    credential = OAuthCredential(
        issuer=issuer,
        client_id=client_id,
        token_url=f"{issuer}/api/accounts/oauth/token",
        revoke_url=f"{issuer}/api/accounts/oauth/revoke",
        resource=_RESOURCE,
    )
    tokens = await _redeem(client, credential, consent)
    claims = await _verify(client, credential, tokens.id_token or "", nonce)
    label = one_line(str(claims.get("email") or claims.get("name") or claims["sub"]), 80)
    registration = msgspec.json.encode(_Registration(1, issuer, client_id))
    await asyncio.to_thread(write_atomically, sign_in_file(name, "json"), registration, PRIVATE)
    return await _save_credential(provider, label, credential, tokens)


async def _ask_for_consent(provider: Provider, nonce: str, show: Show) -> tuple[Consent, str]:
    """The consent and the client id, which OpenAI either issued earlier or has issued just now."""
    known = _registered_id(provider.key.stored_as, provider.oauth_url)
    identity = {"client_id": known} if known else {"client_id": _REGISTRATION_ENTRY, "agent_name_hint": "toh"}
    parameters = identity | {
        "ext_agent_host_id": f"urn:uuid:{persistent_id(paths.data_dir() / 'sign-in/host-id')}",
        "response_type": "code",
        "scope": f"openid profile email offline_access resource.invoke {_PLAN_SCOPE}",
        "resource": _RESOURCE,
        "state": random_token(),
        "nonce": nonce,
    }
    page, port = f"{provider.oauth_url}/api/accounts/authorize", provider.table.oauth_port
    consent = await consent_in_browser(page, parameters, show, path=_CALLBACK_PATH, port=port)
    client_id = consent.query.get("client_id") or known
    if not client_id or client_id == _REGISTRATION_ENTRY:
        raise OAuthError("OpenAI did not register toh for this account.")
    if known and client_id != known:
        remove = f"toh providers remove {provider.id}"
        hint = suggest("To change accounts, remove the provider first with {}.", remove, "/providers")
        message = f"That is not the account that {provider.id} is registered for."
        raise TohError("SIGN_IN_FAILED", message, hint)
    return consent, client_id


async def _redeem(client: HttpClient, credential: OAuthCredential, consent: Consent) -> Tokens:
    form = {
        "grant_type": "authorization_code",
        "client_id": credential.client_id,
        "resource": _RESOURCE,
        "code": consent.code,
        "code_verifier": consent.verifier,
        "redirect_uri": consent.redirect_uri,
    }
    try:
        tokens = await post(client, credential.token_url, Tokens, data=form)
    except OAuthError as error:
        if error.name == "invalid_grant":
            raise OAuthError(f"{error.message} That is also its answer to a Free account.") from None
        raise
    if _PLAN_SCOPE not in (tokens.scope or "").split():
        raise OAuthError("The account did not allow toh to use its plan.")
    return tokens


def _registered_id(name: str, issuer: str) -> str | None:
    """The issued id outlasts a sign-out. If its file is unreadable, the next sign-in just registers again."""
    try:
        registration = msgspec.json.decode(sign_in_file(name, "json").read_bytes(), type=_Registration)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    return registration.client_id if registration.issuer == issuer else None


async def _verify(client: HttpClient, credential: OAuthCredential, id_token: str, nonce: str) -> Json:
    """The claims of a valid ID token."""
    import jwt

    try:
        published = await client.fetch("GET", f"{credential.issuer}/.well-known/jwks.json")
        keys = jwt.PyJWKSet.from_dict(msgspec.json.decode(published, type=Json))
        claims = jwt.decode(
            id_token,
            keys[jwt.get_unverified_header(id_token).get("kid", "")],
            algorithms=["RS256"],
            issuer=credential.issuer,
            audience=credential.client_id,
            leeway=_CLOCK_SKEW,
            options={"require": ["exp", "sub"]},
        )
    except TohError as error:
        raise OAuthError(f"The keys that verify the ID token could not be fetched. {error.message}") from None
    except (jwt.PyJWTError, msgspec.DecodeError, UnicodeDecodeError, KeyError) as error:
        raise OAuthError(f"The ID token is not valid: {one_line(str(error), 100).rstrip('.')}.") from None
    if claims.get("nonce") != nonce:
        raise OAuthError("The ID token is not valid: it has the nonce of another sign-in.")
    return claims


# GitHub Copilot, through the device flow of an OAuth app that the user has registered


class _User(Struct):
    login: str


async def _sign_in_to_copilot(client: HttpClient, provider: Provider, show: Show) -> str:
    issuer, client_id = provider.oauth_url, provider.table.oauth_client_id or ""
    code_url, token_url = f"{issuer}/login/device/code", f"{issuer}/login/oauth/access_token"
    credential = OAuthCredential(issuer=issuer, client_id=client_id, token_url=token_url)
    tokens = await consent_on_device(client, code_url, token_url, client_id, "read:user", show)
    label = await _user_name(client, issuer, tokens)
    return await _save_credential(provider, label, credential, tokens)


async def _user_name(client: HttpClient, issuer: str, tokens: Tokens) -> str:
    """The name is only a label, so failing to get it does not fail the sign-in."""
    host = urlsplit(issuer).netloc
    api = f"https://api.{host}" if host == "github.com" or host.endswith(".ghe.com") else f"{issuer}/api/v3"
    headers = {"authorization": f"Bearer {checked_key(tokens.access_token, 'The access token').reveal()}"}
    try:
        user = await client.fetch("GET", f"{api}/user", timeout=10.0, headers=headers)
        return one_line(msgspec.json.decode(user, type=_User).login, 80)
    except (TohError, msgspec.DecodeError, UnicodeDecodeError):
        return "a GitHub account"


# OpenRouter, whose sign-in ends in an ordinary API key


class _Issued(Struct):
    key: str
    user_id: str | None = None


async def _sign_in_to_openrouter(client: HttpClient, provider: Provider, show: Show) -> str:
    consent = await consent_in_browser(
        f"{provider.oauth_url}/auth",
        {"key_label": "toh"},
        show,
        path=f"/callback/{random_token()}",  # It sends no `state` back, so the path does that job.
        port=provider.table.oauth_port,
        redirect_field="callback_url",
    )
    proof = {"code": consent.code, "code_verifier": consent.verifier, "code_challenge_method": "S256"}
    issued = await post(client, f"{provider.oauth_url}/api/v1/auth/keys", _Issued, json=proof)
    key = checked_key(issued.key, "The key from OpenRouter")
    label = one_line(issued.user_id or "an OpenRouter account", 80)
    return await store_key(provider.key.stored_as, origin_of(provider.base_url), key, label=label)
