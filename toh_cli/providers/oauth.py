"""OAuth: requests to an authorisation server, and the loopback redirect and device code flows."""

import asyncio
import base64
import hashlib
import os
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self, TypeVar
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
from msgspec import Struct

from toh_cli.core.errors import TohError
from toh_cli.core.text import one_line
from toh_cli.net.client import HttpClient

_EXPIRY_MARGIN = 60.0  # A token must outlive the upload of the request that carries it.
TIME_LIMIT = 30.0  # For all of the requests and the waits between them.
RETRY_DELAYS = (1.0, 2.0)  # Before each retry of a rate-limited request.
CONSENT_TIMEOUT = 600.0  # How long the user has to finish in the browser.
SLOW_DOWN_STEP = 5.0  # Added to the polling interval when the server asks to slow down.

# The errors after which only a new sign-in helps.
FINAL_ERRORS = (
    *("invalid_grant", "invalid_refresh_token", "bad_refresh_token", "token_expired"),
    *("refresh_token_expired", "refresh_token_invalidated", "refresh_token_reused"),
)
# An error reply can quote the secret that was sent, so only one of these names is ever shown from it.
_KNOWN_ERRORS = (
    *FINAL_ERRORS,
    *("authorization_pending", "slow_down", "expired_token", "access_denied", "device_flow_disabled"),
    *("invalid_client", "incorrect_client_credentials", "unauthorized_client", "invalid_scope"),
)

T = TypeVar("T")
Query = dict[str, str]

_HOST = "127.0.0.1"  # OpenAI refuses the name `localhost`.
# The page claims no success, because the code has yet to be exchanged for tokens.
_RECEIVED = b"toh has the answer. Close this tab, and see the result in your terminal.\n"
_RESPONSE = (
    b"HTTP/1.1 %s\r\n"
    b"Content-Type: text/plain\r\n"
    b"Cache-Control: no-store\r\n"
    b"Connection: close\r\n"
    b"Content-Length: %d\r\n\r\n%s"
)
_DECLINED = "The sign-in was declined."


class Tokens(Struct, frozen=True):
    """A token endpoint's answer."""

    access_token: str
    refresh_token: str | None = None
    id_token: str | None = None
    expires_in: float | None = None
    earliest_refresh_at: float | None = None
    scope: str | None = None

    @property
    def renew_at(self) -> float | None:
        if self.expires_in is None:
            return None
        expiry = time.time() + self.expires_in
        in_good_time = expiry - min(_EXPIRY_MARGIN, self.expires_in / 2)
        return min(max(in_good_time, self.earliest_refresh_at or 0), expiry)


class OAuthError(TohError):
    """`name` is the OAuth error, if the server gave a known one."""

    def __init__(
        self, message: str, name: str = "", status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__("SIGN_IN_FAILED", message, status=status, retry_after=retry_after)
        self.name = name


class _ErrorReply(Struct):
    """GitHub reports its errors with the status 200."""

    error: Any = None
    interval: float | None = None


async def post(client: HttpClient, url: str, answer: type[T], **body: Any) -> T:
    """Ask an authorisation server. `body` is httpx's `data` or `json`.

    A code or refresh token can be used once. After a network error or a 5xx nobody knows whether it was
    spent, and a second use can end the sign-in. So only a 429 is retried, and every failure is
    SIGN_IN_FAILED, which the agent does not retry either.
    """
    return await retry_rate_limited(lambda deadline: post_once(client, url, answer, deadline, **body))


async def retry_rate_limited(attempt: Callable[[float], Awaitable[T]]) -> T:
    """`attempt` is given the deadline, on the event loop's clock."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + TIME_LIMIT
    for pause in RETRY_DELAYS:
        try:
            return await attempt(deadline)
        except OAuthError as error:
            wait = max(pause, error.retry_after or 0)
            if error.status != 429 or error.name in FINAL_ERRORS or clock() + wait >= deadline:
                raise
        await asyncio.sleep(wait)
    return await attempt(deadline)


async def post_once(client: HttpClient, url: str, answer: type[T], deadline: float, **body: Any) -> T:
    try:
        async with asyncio.timeout_at(deadline):
            reply = await client.fetch("POST", url, headers={"accept": "application/json"}, **body)
    except TimeoutError:
        raise OAuthError(f"The sign-in server did not answer within {TIME_LIMIT:g} s.") from None
    except TohError as error:
        if error.status is None:
            raise OAuthError(error.message) from None
        raise _server_error(error.detail, error.status, error.retry_after) from None
    try:
        outcome = msgspec.json.decode(reply, type=_ErrorReply, strict=False)
        if outcome.error:
            raise _server_error(str(outcome.error), None, outcome.interval)
        result = msgspec.json.decode(reply, type=answer, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise OAuthError("The sign-in server's answer is not in the expected form.") from None
    if isinstance(result, Tokens):
        client.redactor.add(result.access_token, result.refresh_token, result.id_token)
    return result


def _server_error(said: str, status: int | None, retry_after: float | None) -> OAuthError:
    name = next((word for word in re.findall(r"\w+", said) if word in _KNOWN_ERRORS), "")
    verb = f"answered {status}" if status else "refused"
    cause = f" ({name})" if name else ""
    return OAuthError(f"The sign-in server {verb}{cause}.", name, status, retry_after)


class CallbackServer:
    """Listens while entered, on any free port for 0. `query` comes from the first visit or paste."""

    def __init__(self, path: str, port: int) -> None:
        self._path, self._port = path, port
        self._visits: set[asyncio.StreamWriter] = set()
        self.query: asyncio.Future[Query] = asyncio.get_running_loop().create_future()

    async def __aenter__(self) -> Self:
        try:
            self._server = await asyncio.start_server(self._serve, _HOST, self._port)
        except OSError as error:
            message = f"Cannot listen on port {self._port} for the browser: {os.strerror(error.errno or 0)}."
            hint = "Nothing was changed. Free the port, or remove oauth_port to use any free one."
            raise TohError("SIGN_IN_FAILED", message, hint) from error
        self.url = f"http://{_HOST}:{self._server.sockets[0].getsockname()[1]}{self._path}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        for visit in self._visits:  # Browsers open spare connections, and leave them silent.
            visit.close()

    def paste(self, text: str) -> None:
        if not self._accept(text.strip().strip("'\"<>")):
            hint = f"Paste the whole address, which starts with {self.url}?"
            raise TohError("USAGE", "That is not the address that this sign-in ends at.", hint)

    def _accept(self, address: str) -> bool:
        try:
            parts = urlsplit(address)
        except ValueError:
            return False
        is_answer = parts.path.endswith(self._path) and bool(parts.query)
        if is_answer and not self.query.done():
            self.query.set_result(dict(parse_qsl(parts.query)))
        return is_answer

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._visits.add(writer)
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            method, _, rest = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").partition(" ")
            found = method == "GET" and self._accept(rest.partition(" ")[0])
            status, body = (b"200 OK", _RECEIVED) if found else (b"404 Not Found", b"")
            writer.write(_RESPONSE % (status, len(body), body))
        self._visits.discard(writer)
        writer.close()


class AuthPrompt(Struct, frozen=True):
    """What the user has to do next."""

    url: str
    code: str = ""  # To be typed on that page.
    # Accepts the final address from a browser on another machine. Raises USAGE for any other text.
    paste: Callable[[str], None] | None = None


Show = Callable[[AuthPrompt], None]


class Consent(Struct, frozen=True):
    """What a token endpoint wants as proof, and the rest of what the browser brought back."""

    code: str
    verifier: str
    redirect_uri: str
    query: Query


class _DeviceCode(Struct):
    device_code: str
    user_code: str
    verification_uri: str
    expires_in: float = CONSENT_TIMEOUT
    interval: float = 5.0


def random_token() -> str:
    return secrets.token_urlsafe(32)


async def consent_in_browser(
    page: str, parameters: Query, show: Show, *, path: str, port: int, redirect_field: str = "redirect_uri"
) -> Consent:
    """An authorisation code with PKCE. A `state` among `parameters` must come back unchanged."""
    verifier = random_token()
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=").decode()
    async with CallbackServer(path, port) as callback:
        proof = {redirect_field: callback.url, "code_challenge": challenge, "code_challenge_method": "S256"}
        show(AuthPrompt(f"{page}?{urlencode(parameters | proof)}", paste=callback.paste))
        try:
            query = await asyncio.wait_for(callback.query, CONSENT_TIMEOUT)
        except TimeoutError:
            raise _timed_out(CONSENT_TIMEOUT) from None
    if "state" in parameters and query.get("state") != parameters["state"]:
        raise OAuthError("The browser's answer has the wrong `state`, so it belongs to another sign-in.")
    if query.get("error") == "access_denied":
        raise OAuthError(_DECLINED)
    if error := query.get("error"):
        raise OAuthError(f"The sign-in failed: {one_line(error, 60)}.")
    if not query.get("code"):
        raise OAuthError("The browser's answer has no code.")
    return Consent(query["code"], verifier, callback.url, query)


async def consent_on_device(
    client: HttpClient, code_url: str, token_url: str, client_id: str, scope: str, show: Show
) -> Tokens:
    """The device flow of RFC 8628."""
    device = await post(client, code_url, _DeviceCode, data={"client_id": client_id, "scope": scope})
    if not device.verification_uri.startswith(("https://", "http://")):
        raise OAuthError("The sign-in server named no web page for the code.")
    show(AuthPrompt(one_line(device.verification_uri, 2000), one_line(device.user_code, 40)))
    form = {
        "client_id": client_id,
        "device_code": device.device_code,
        "grant_type": "urn:ietf:params:oauth:grant-type:device_code",
    }
    clock, interval = asyncio.get_running_loop().time, device.interval
    expiry = clock() + device.expires_in
    while clock() + interval < expiry:
        await asyncio.sleep(interval)
        try:
            return await post(client, token_url, Tokens, data=form)
        except OAuthError as error:
            match error.name:
                case "authorization_pending":
                    pass
                case "slow_down":
                    interval = max(interval + SLOW_DOWN_STEP, error.retry_after or 0)
                case "expired_token":
                    break
                case "access_denied":
                    raise OAuthError(_DECLINED) from None
                case _:
                    raise
    raise _timed_out(device.expires_in)


def _timed_out(seconds: float) -> TohError:
    return OAuthError(f"The sign-in was not finished within {seconds / 60:.0f} min.")
