"""The transports without a network: a route, the reply in some bytes, the request for some messages."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from support.scenes import user
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Message, ToolResult, ToolSpec, encode_json
from toh_cli.core.secrets import Redactor
from toh_cli.providers.route import Model, Route
from toh_cli.transports.accumulator import MessageAccumulator
from toh_cli.transports.history import derive_history
from toh_cli.transports.request import Request
from toh_cli.transports.send import wire_for

READ = ToolSpec("read", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}})


def route_to(
    api="chat_completions", dialect="generic", model="m", url="http://127.0.0.1:1", model_fields=None, **row
):
    known = Model(id=model, name=model, **model_fields or {})
    row = {"provider": "gw", "vendor": "gw", "auth": "none"} | row
    return Route(model=known, api=api, dialect=dialect, base_url=url, **row)


def read(route, chunks, events=None, history=()):
    """The reply, as a session log gives it back."""
    reader = wire_for(route).Reader(
        route, MessageAccumulator([].append if events is None else events.append, Redactor(), history)
    )
    for chunk in getattr(chunks, "parts", chunks):
        reader.feed(chunk)
        if reader.done:
            break
    return msgspec.json.decode(msgspec.json.encode(reader.finish()), type=Message)


def failure(route, chunks):
    with pytest.raises(TohError) as caught:
        read(route, chunks)
    return caught.value


def results_of(reply):
    return [ToolResult(call.id, call.name, f"result {n}") for n, call in enumerate(reply.calls, 1)]


def wire_request(route, messages=(), **options):
    request = Request(messages=messages or [user("hi")], **{"system": "Be brief.", "tools": [READ]} | options)
    return wire_for(route).build_request(
        route, replace(request, messages=derive_history(request.messages, route))
    )


def body_for(route, messages=(), **options):
    return json.loads(encode_json(wire_request(route, messages, **options).body))
