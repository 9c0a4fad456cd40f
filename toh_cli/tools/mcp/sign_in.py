"""OAuth for MCP servers. The package does the protocol, and its tokens are stored with toh's keys."""

import asyncio
import hashlib
import shlex
from contextlib import suppress
from functools import partial
from urllib.parse import urlencode

from mcp.client import oauth
from mcp.client.oauth import OAuthError, StoreKey
from pydantic import ValidationError

from toh_cli.config import credentials
from toh_cli.config.settings import McpSettings, expand_variables
from toh_cli.core.errors import TohError
from toh_cli.core.secrets import Redactor, Secret
from toh_cli.core.text import one_line, sentence
from toh_cli.providers.accounts import credential_lock
from toh_cli.providers.oauth import CONSENT_TIMEOUT, AuthPrompt, CallbackServer, Show
from toh_cli.providers.provider import origin_of
from toh_cli.tools.mcp.transports import http_client, quiet_logs, server_url

_ERROR_WIDTH = 300


class _TokenStore(oauth.InMemoryOAuthStore):
    """Keeps the package's record of one server's tokens as a stored key, and all else in memory."""

    def __init__(self, server: str, url: str, redactor: Redactor) -> None:
        super().__init__()
        self.where = ""  # Where the tokens were last put, in words.
        self._name = f"mcp:{server}:{hashlib.sha256(url.encode()).hexdigest()[:16]}"
        self._origin = origin_of(url)
        self._redactor = redactor

    async def get(self, key: StoreKey) -> str | None:
        if key.kind != "tokens":
            return await super().get(key)
        entry = credentials.stored_keys().get(self._name)
        record = await credentials.secret_of(entry) if entry else None
        if entry and not record and entry != credentials.stored_keys().get(self._name):
            return await self.get(key)  # Another toh has just replaced it in the keyring.
        self._redactor.add(*credentials.tokens_in(record) if record else ())
        return record.reveal() if record else None

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        if key.kind != "tokens":
            return await super().compare_and_set(key, expected, value, ttl)
        async with credential_lock(self._name):
            if await self.get(key) != expected:
                return False
            if value is None:
                return await credentials.delete_key(self._name)
            self._redactor.add(*credentials.tokens_in(record := Secret(value)))
            earlier = credentials.stored_keys().get(self._name)
            # A keyring that was silent at the sign-in must not hold up every refresh.
            try_keyring = not earlier or bool(earlier.account)
            self.where = await credentials.store_key(
                self._name, self._origin, record, try_keyring=try_keyring
            )
        return True


def stored_auth(server: str, url: str, redactor: Redactor) -> oauth.UserAuth:
    """Sends the stored token, if there is one, and refreshes it. It never involves the user."""
    return _auth(url, _TokenStore(server, url, redactor), oauth.ServerSettings())


async def log_in(
    server: str, settings: McpSettings, scopes: list[str], show: Show, redactor: Redactor
) -> str:
    """Have the user consent in a browser. Returns where the tokens were stored."""
    url = server_url(settings)
    store = _TokenStore(server, url, redactor)
    try:
        with quiet_logs():
            await _authorize(url, store, settings, scopes, show)
    except oauth.PreRegistrationRequiredError:
        hint = "Register an app for http://127.0.0.1:PORT/callback, then set oauth_client_id and oauth_port."
        raise TohError("SIGN_IN_FAILED", f"{server} does not let toh register itself.", hint) from None
    except OAuthError as error:
        message = redactor.redact(f"The sign-in to {server} failed: {_cause(error)}")
        raise TohError(
            "SIGN_IN_FAILED", message, "Check that the server uses OAuth, and try again."
        ) from None
    return store.where


async def revoke(server: str, entry: credentials.StoredKey) -> bool:
    """Whether the authorisation server took the stored tokens back."""
    with suppress(OAuthError, ValidationError), quiet_logs():
        if record := await credentials.secret_of(entry):
            url = oauth.StoredTokens.model_validate_json(record.reveal()).context.server_url
            return await stored_auth(server, url, Redactor()).delete_tokens()
    return False


def explain(error: OAuthError, server: str) -> str:
    """Why a request to `server` was not authorised, and what to do."""
    words = ["toh", "mcp", "login", server]
    if not isinstance(error, oauth.AuthorizationRequiredError):
        return f"its sign-in failed: {_cause(error)} If that lasts, run `{shlex.join(words)}`."
    if error.challenge and error.challenge.insufficient_scope:
        words += (f"--scope={scope}" for scope in error.challenge.scopes)
        return f"it needs more access. Run `{shlex.join(words)}`."
    why = "it wants a sign-in (HTTP 401)" if error.reason == "no_tokens" else "its sign-in has expired"
    return f"{why}. Run `{shlex.join(words)}`."


async def _authorize(
    url: str, store: _TokenStore, settings: McpSettings, scopes: list[str], show: Show
) -> None:
    issuer = (await _auth(url, store, oauth.ServerSettings()).discover()).authorization_server.issuer
    client_id = expand_variables(settings.oauth_client_id or "", "oauth_client_id")
    # With a path for each issuer, one cannot pass off another's code as its own (RFC 9700, 4.4.2.2).
    path = "/callback" if client_id else f"/{oauth.issuer_hash(issuer)}/callback"
    async with CallbackServer(path, settings.oauth_port) as callback:
        client = oauth.RegisteredClient(issuer=issuer, client_id=client_id) if client_id else None
        flow = oauth.ServerSettings(
            issuer=issuer, client=client, redirect_uri=callback.url, allow_fixed_redirect_uri=True
        )
        auth = _auth(url, store, flow)
        request = await auth.start_authorization(session_id="toh", additional_scopes=scopes)
        show(AuthPrompt(request.url, paste=callback.paste))
        try:
            query = await asyncio.wait_for(callback.query, CONSENT_TIMEOUT)
        except TimeoutError:
            raise OAuthError(f"It was not finished within {CONSENT_TIMEOUT / 60:.0f} min") from None
    await auth.finish_authorization(f"{callback.url}?{urlencode(query)}", session_id="toh")


def _auth(url: str, store: _TokenStore, settings: oauth.ServerSettings) -> oauth.UserAuth:
    app = oauth.OAuthApp(
        "toh", store=store, server_settings={url: settings}, http_client_factory=partial(http_client, url)
    )
    return app.auth(url, user_id="user")


def _cause(error: OAuthError) -> str:
    if isinstance(error.__cause__, TohError):  # From the store.
        return error.__cause__.message
    # Any further sentence names the package's own options.
    return sentence(one_line(str(error).partition(". ")[0], _ERROR_WIDTH))
