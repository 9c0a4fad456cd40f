"""One model call, on whichever wire API the route names."""

import logging
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.config.settings import RetrySettings
from toh_cli.core.errors import REASONS, Command, Hint, TohError, login_command, suggest
from toh_cli.core.events import Emit, Notice
from toh_cli.core.messages import AssistantMessage, Refusal, encode_json
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import one_line
from toh_cli.net import Response
from toh_cli.net.classify import UNEXPLAINED, error_matches, has_word, request_id_in
from toh_cli.net.client import HttpClient
from toh_cli.providers.auth import request_headers
from toh_cli.providers.route import Route
from toh_cli.transports.accumulator import MessageAccumulator
from toh_cli.transports.history import FRESH_START, derive_history
from toh_cli.transports.reader import StreamReader
from toh_cli.transports.request import Feature, Request, WireRequest

logger = logging.getLogger(__name__)

MAX_RETRY_AFTER = 60.0
_DEFAULT_DELAYS = RetrySettings().initial_delay, RetrySettings().max_delay
_HEAD_BYTES = 2048  # How much of a response is searched for the signs of another wire API.

_API_SIGNS = re.compile(
    rb"""
      (?P<chat_completions>"choices":\s*\[\s*\{)
    | (?P<responses>"type":\s*"response\.|"object":\s*"response")
    | (?P<anthropic_messages>"type":\s*"(message_start|content_block_)|"stop_reason":)
    | (?P<google_generative_ai>"candidates":\s*\[)
    | (?P<bedrock_converse>:event-type)
    """,
    re.VERBOSE,
)

# How vendors word the refusal of a part that `send` then leaves out.
_REFUSED_REASONING = (
    r"bound to a different conversation|invalid .?signature.? in .?thinking|invalid .?data.? in .?redacted"
    r"|thinking.{0,40} blocks .{0,40}cannot be modified|encrypted content.{0,80} could not be"
    r"|invalid_encrypted_content|(corrupted|invalid) thought.signature|thought.signature is not valid"
)
_RETIRED_MODEL = r"model_(decommissioned|not_available)|model .{0,100}(been decommissioned|its end of life)"


async def send(client: HttpClient, route: Route, request: Request, emit: Emit) -> AssistantMessage:
    """One attempt; retrying is the caller's job. A failed, cut, empty or filtered reply raises.

    If the endpoint refuses an optional part of the request, the request is sent again without it.
    """
    known = refusal = request.refusal or Refusal(route.origin)
    asked = min(filter(None, (request.max_tokens, known.max_tokens)), default=None)
    request = replace(request, refused=known.parts, max_tokens=asked)
    try:
        while True:
            try:
                reply = await _attempt_with_valid_reasoning(client, route, request, emit)
                break
            except TohError as error:
                from toh_cli.transports.refusals import remedy

                found = remedy(error, route, request, _build, may_lower_limit=request.max_tokens == asked)
                if found is None:
                    refusal = refusal if error.is_retried else known  # Forget what did not help.
                    raise
            request, notice = found
            limit = known.max_tokens if request.max_tokens == asked else request.max_tokens
            refusal = Refusal(route.origin, request.refused, limit)
            emit(Notice(notice))
        if reply.stop == "length":  # The account may have been topped up since, so ask for more next time.
            refusal = replace(refusal, max_tokens=None)
        return reply
    finally:
        if refusal != known and request.on_refusal:
            request.on_refusal(refusal)


async def _attempt_with_valid_reasoning(
    client: HttpClient, route: Route, request: Request, emit: Emit
) -> AssistantMessage:
    try:
        return await _attempt(client, route, request, emit)
    except TohError as error:
        if not (error.status in (400, 422) and error_matches(error, _REFUSED_REASONING)):
            raise
    emit(Notice("The provider refused the model's earlier reasoning, so toh now leaves it out."))
    reply = await _attempt(client, route, request, emit, fresh_start=True)
    return replace(reply, content=(FRESH_START, *reply.content))


async def _attempt(
    client: HttpClient, route: Route, request: Request, emit: Emit, *, fresh_start: bool = False
) -> AssistantMessage:
    history = derive_history(request.messages, route, fresh_start=fresh_start, cache=request.history_cache)
    request = replace(request, messages=history)
    post = partial(_post, client, route, emit=emit)
    if not request.history_cache.has_images:
        return await post(request)
    from toh_cli.transports.images import ImageSender

    return await ImageSender(route, request, emit).send(client, post)


def _api_hint(route: Route, api: str = "API") -> Hint:
    return suggest("Choose the wire API with {}.", f"toh providers edit {route.provider} --api {api}")


def _check_wire_api(route: Route, head: bytes) -> None:
    mark = _API_SIGNS.search(head)
    if mark and (api := mark.lastgroup) and api != route.api:
        message = f"{route.provider} is set to the {route.api} API, but its endpoint answered in {api}."
        raise TohError("PROVIDER_PROTOCOL_MISMATCH", message, _api_hint(route, api))


def _check_is_stream(route: Route, head: bytes, redactor: Redactor) -> None:
    """Raise if a body that gave no reply is a web page, plain JSON, or text in place of Bedrock's frames."""
    is_binary = route.api == "bedrock_converse"
    if re.match(rb"\s*[<{\[]", head) or (is_binary and head.startswith((b"data:", b"event:", b":"))):
        start = one_line(redactor.redact(head.decode(errors="replace")), 120)
        message = f"{route.provider} did not answer with a {route.api} stream, but with: {start}"
        raise TohError("PROVIDER_PROTOCOL_MISMATCH", message, _api_hint(route).after("Check its base URL."))


class Wire(Struct, frozen=True):
    build_request: Callable[[Route, Request], WireRequest]
    Reader: type[StreamReader[Any]]


def wire_for(route: Route) -> Wire:
    """Each wire API is a subpackage of that name, imported on first use."""
    package = f"toh_cli.transports.{route.api}"
    return Wire(import_module(f"{package}.request").build_request, import_module(f"{package}.stream").Reader)


def _build(route: Route, request: Request) -> WireRequest:
    """The wire API's request, without the parts that the endpoint has refused."""
    refused = request.refused
    if Feature.ANSWER_SCHEMA in refused:
        request = replace(request, schema=None)
    if Feature.SHOWN_REASONING in refused:
        request = replace(request, shows_reasoning=False)
    if Feature.DEFAULT_LIMIT in refused and request.is_default_limit:
        request = replace(request, max_tokens=None)
    built = wire_for(route).build_request(route, request)
    for part in refused:
        path, _, value = part.partition("=")
        field, _, inner = path.partition(".")
        outer = built.body.get(field, {})
        if value and (outer.get(inner) if inner else outer) != value:
            continue
        if inner and (rest := {key: each for key, each in outer.items() if key != inner}):
            built.body[field] = rest
        else:
            built.body.pop(field, None)
    return built


async def _post(
    client: HttpClient, route: Route, request: Request, emit: Emit, *, may_refresh: bool = True
) -> AssistantMessage:
    """`request` holds a derived history. A sign-in's rejected token is refreshed, and tried once more."""
    built = _build(route, request)
    url = endpoint(route, built.path)
    # The cache would keep images in memory between steps.
    body = encode_json(built.body) if request.images else request.history_cache.encode(built.body)
    headers = {"content-type": "application/json", "accept": "text/event-stream"} | built.headers
    headers |= await request_headers(
        client, route, session_id=request.session_id, purpose=request.purpose, messages=request.messages
    )
    if route.auth == "aws_sdk_default" and "authorization" not in headers:
        from toh_cli.transports.aws_signing import signature_headers

        headers |= await signature_headers(client.redactor, "POST", url, body)
    tool_types = ",".join(tool.get("type", "function") for tool in built.body.get("tools", ()))
    logger.debug("POST %s api=%s bytes=%d tools=%s", url.partition("?")[0], route.api, len(body), tool_types)
    reader = wire_for(route).Reader(route, MessageAccumulator(emit, client.redactor, request.messages))
    request_id = None
    try:
        async with client.stream(
            "POST",
            url,
            timeout=route.idle_timeout,
            headers=headers,
            content=body,
            extensions={"purpose": request.purpose},
        ) as reply:
            request_id = request_id_in(reply.headers)
            return await _read(reply, reader)
    except TohError as error:
        error.request_id = error.request_id or request_id
        if route.auth == "oauth" and error.status == 401 and may_refresh and not reader.accumulator.parts:
            from toh_cli.providers.accounts import replace_rejected_token

            if await replace_rejected_token(client, route, headers["authorization"]):
                return await _post(client, route, request, emit, may_refresh=False)
        raise _with_route_hint(error, route).redact(client.redactor) from error.__cause__


def endpoint(route: Route, path: str) -> str:
    """The base URL can have a query of its own, such as Azure's `api-version`."""
    base = urlsplit(route.base_url)
    path, _, query = path.partition("?")
    prefix, root = base.path.rstrip("/"), route.quirks.root_path
    if f"{root}/".startswith(f"{prefix}/") and not (prefix and base.query):
        prefix = root
    return base._replace(path=prefix + path, query="&".join(filter(None, (base.query, query)))).geturl()


async def _read(reply: Response, reader: StreamReader[Any]) -> AssistantMessage:
    head = b""
    try:
        async for chunk in reply.chunks:
            if len(head) < _HEAD_BYTES and not reader.accumulator.parts:
                head += chunk[: _HEAD_BYTES - len(head)]
                _check_wire_api(reader.route, head)
            reader.feed(chunk)
            if reader.done:
                break
        return reader.finish()
    except TohError as error:
        if error.reason in ("STREAM_CLOSED", "MALFORMED_RESPONSE") and not reader.accumulator.parts:
            _check_is_stream(reader.route, head, reader.accumulator.redactor)
        raise


def _with_route_hint(error: TohError, route: Route) -> TohError:
    """Refine the error and its hint, since the classifier knows neither the provider nor the model."""
    name = route.provider
    status, is_unknown = error.status, error.reason in ("HTTP", "INVALID_REQUEST")
    is_missing = status in (404, 410) and _names_model(error.message, route.model.id)
    if is_unknown and (is_missing or error_matches(error, _RETIRED_MODEL)):
        error = TohError(
            "PROVIDER_MODEL_NOT_FOUND", error.message, status=status, request_id=error.request_id
        )
    if status == 400 and error.message.endswith(UNEXPLAINED) and route.quirks.overflows_silently:
        error = TohError("CONTEXT_WINDOW_EXCEEDED", error.message, status=400, request_id=error.request_id)
    match error.reason, error.status:
        case "HTTP", 404 | 405:
            error.hint = _api_hint(route).after(f"Check the base URL of {name}.")
        case "HTTP", 422:
            error.hint = REASONS["INVALID_REQUEST"][1]
        case "AUTH" | "QUOTA" | "PROVIDER_UNSUPPORTED_CAPABILITY", _ if route.auth == "oauth":
            from toh_cli.providers.accounts import account_hint

            error.hint = account_hint(error, name) or error.hint
        case "INVALID_REQUEST", _ if "on-demand throughput" in error.detail:
            error.hint = f"Name an inference profile, such as global.{route.model.id} or us.{route.model.id}."
        case "AUTH", _ if route.auth == "aws_sdk_default":
            error.hint = "Check the AWS credentials, their region and their access to this model."
        case "AUTH", _:
            error.hint = Hint("", "Check the key, or store another with {}.", login_command(name))
        case "PROVIDER_MODEL_NOT_FOUND", _:
            error.hint = suggest("{} lists its models.", f"toh models --provider {name}", "/model")
        case "HTTP", _ if error.hint == REASONS["HTTP"][1]:
            error.hint = replace(error.hint, command=Command(f"toh providers test {name}", "/providers"))
        case "PROVIDER_PROTOCOL_MISMATCH", _ if error.hint == REASONS[error.reason][1]:
            error.hint = _api_hint(route)
    return error


def _names_model(message: str, model: str) -> bool:
    """A server that only echoes the path has not named the model, even if the path holds it."""
    words = re.sub(r"(https?:/|(?<![\w.-]))/\S+", "", message.partition(": ")[2])
    return has_word(words, model)


def retry_delay(error: TohError, attempt: int, policy: RetrySettings) -> float | None:
    """Seconds to wait after the failed `attempt`, or None to give up."""
    persistent = policy.mode == "always"
    if not error.is_retried or (attempt > policy.max_retries and not persistent):
        return None
    if error.retry_after is not None:
        if error.retry_after > MAX_RETRY_AFTER and not persistent:
            error.hint = f"The provider asks for a wait of {error.retry_after:.0f} s. {error.hint}"
            return None
        return min(error.retry_after, MAX_RETRY_AFTER)
    if error.reason == "RATE_LIMIT" and (policy.initial_delay, policy.max_delay) == _DEFAULT_DELAYS:
        policy = replace(policy, initial_delay=2.0, max_delay=32.0)  # Rate limits count by the minute.
    backoff = min(policy.initial_delay * 2.0 ** min(attempt - 1, 32), policy.max_delay)
    from random import uniform

    return min(backoff * uniform(1 - policy.jitter, 1 + policy.jitter), policy.max_delay)
