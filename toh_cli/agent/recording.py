"""`--record` and `--replay`: the provider's side of a run, kept in a file.

A request is matched by its position in a sequence, and a sequence by the prompts that open it. Nothing that
toh or a tool wrote is compared, so a recording survives a change of folder, date, tool output or toh itself.
"""

import asyncio
import os
import shlex
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import httpx
import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from toh_cli.config.instructions import Instructions
from toh_cli.config.settings import ModelOverride, ProviderSettings, RetrySettings, Settings
from toh_cli.core import paths
from toh_cli.core.errors import TohError, suggest
from toh_cli.core.events import Emit
from toh_cli.core.messages import AssistantMessage, AssistantPart, Image, Note, ToolCall, UserMessage
from toh_cli.core.options import ToolSet, WireApi
from toh_cli.core.secrets import Redactor
from toh_cli.core.storage import write_atomically
from toh_cli.core.text import common_ends, plural, well_formed
from toh_cli.net.cassette import RecordedResponse, RecordingTransport, ReplayTransport
from toh_cli.net.client import HttpClient
from toh_cli.providers.dialects import DIALECTS
from toh_cli.providers.route import Model, Route, WebSearch, cost_of, searches_in
from toh_cli.tools.aliases import decode_arguments
from toh_cli.transports.request import Request
from toh_cli.transports.send import MAX_RETRY_AFTER, send

FORMAT_VERSION = 1

_RECORD_AGAIN = suggest("If the change is intended, record the run again with {}.", "--record")
_REPLAY_URL = "http://replay.invalid"
_CONTEXT_SHOWN, _TEXT_SHOWN = 20, 80


class RecordedRoute(Struct, frozen=True):
    """The fields of a route that decide how a run goes. With them a replay needs no settings."""

    provider: str
    vendor: str
    model: Model
    api: WireApi
    dialect: str
    web_search: WebSearch
    max_tokens: int | None
    retry: RetrySettings
    tool_set: ToolSet = "standard"

    def __post_init__(self) -> None:
        if self.dialect not in DIALECTS:
            raise ValueError(f"This toh does not know the dialect {self.dialect!r}")


class RecordingHeader(Struct, tag="recording"):
    version: int
    folder: str
    instructions: list[str]  # --system and the project's AGENTS.md files
    setups: Annotated[list[RecordedRoute], Meta(min_length=1)]  # The session's model, then its subagents'.
    exchanges: int  # Shows whether the file has been cut short.


class RequestKey(Struct, frozen=True, omit_defaults=True):
    """What identifies a request."""

    purpose: str  # "turn" or "compaction" for a model; "search" or "fetch" for a web tool.
    model: str = ""
    prompts: tuple[str, ...] = ()  # Set only in the first request of a sequence.

    def describe(self) -> str:
        return f"a {self.purpose} request" + (f" to {self.model}" if self.model else "")


class Exchange(Struct, tag="exchange", omit_defaults=True):
    strand: int  # Its sequence's number. The session, each subagent and each web call is one sequence.
    request: RequestKey
    response: RecordedResponse
    cost: float | None = None  # Prices can depend on the hour, and --max-cost on the price.


def _load(path: Path) -> tuple[RecordingHeader, list[Exchange]]:
    place = ""
    try:
        lines = enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1)
        header, exchanges = None, []
        for number, line in lines:
            place = f", line {number}"
            if line.strip() and header:
                exchanges.append(msgspec.json.decode(line, type=Exchange))
            elif line.strip():
                header = _decode_header(line)
        place = ""
        if header is None:
            raise ValueError("it is empty")
        if len(exchanges) != header.exchanges:
            raise ValueError(f"it holds {len(exchanges)} of its {header.exchanges} exchanges")
    except OSError as error:
        raise TohError("USAGE", f"Cannot replay {path}: {error.strerror}.", "Check the path.") from error
    except (ValueError, RecursionError) as error:
        problem = "it is not UTF-8 text" if isinstance(error, UnicodeDecodeError) else error
        hint = suggest("Record the run again with {}.", "--record")
        raise TohError("USAGE", f"Cannot replay {path}{place}: {problem}.", hint) from error
    return header, exchanges


def _decode_header(line: str) -> RecordingHeader:
    match msgspec.json.decode(line):
        case {"type": "recording", "version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(f"a newer toh wrote it, in version {version} of the format")
        case {"type": "recording"}:
            return msgspec.json.decode(line, type=RecordingHeader)
        case _:
            raise ValueError("it is not a recording")


class _Sequence:
    """The requests of one task: the session's, a subagent's or a web call's."""

    def __init__(self) -> None:
        self.sending: tuple[Route, Request] | None = None
        self.has_prompted = False
        self.latest: Exchange | None = None

    def key_for(self, request: httpx.Request) -> RequestKey | None:
        """None for a request that is not part of the conversation, such as a sign-in refresh."""
        purpose, subject = request.extensions.get("purpose"), request.extensions.get("subject")
        if purpose and subject:  # A web tool's call.
            return RequestKey(purpose, prompts=(subject,))
        if not (purpose and self.sending):
            return None
        route, sent = self.sending
        is_first = purpose == "turn" and not self.has_prompted
        self.has_prompted |= is_first
        return RequestKey(purpose, _name(route), _prompts_in(sent) if is_first else ())


class Cassette(ABC):
    def __init__(self, path: Path, cwd: Path, system: str | None, redactor: Redactor) -> None:
        self._path = path
        self._folder = well_formed(str(cwd))
        self._instructions = _instructions(cwd, system)
        self._redactor = redactor
        self._is_closed = False
        self._sequences: defaultdict[object, _Sequence] = defaultdict(_Sequence)

    @abstractmethod
    def wrap(self, network: httpx.AsyncBaseTransport) -> httpx.AsyncBaseTransport: ...

    async def close(self, error: TohError | None) -> TohError | None:
        """Call after the turn. Returns its error, or why the recording was not saved or did not match."""
        was_closed, self._is_closed = self._is_closed, True
        try:
            if not was_closed:
                await asyncio.to_thread(self._finish, error)
        except TohError as own_error:
            return error if error and error.reason == "ABORTED" else own_error
        return error

    @abstractmethod
    def _finish(self, error: TohError | None) -> None: ...

    def adapt_settings(self, settings: Settings) -> Settings:
        return settings

    def adapt_route(self, route: Route) -> Route:
        return replace(route, files_api=False)  # Which images need an upload differs from run to run.

    async def send(self, client: HttpClient, route: Route, request: Request, emit: Emit) -> AssistantMessage:
        if self._is_closed:
            raise TohError("USAGE", f"{self._path} holds one turn.", "Use a new agent for another.")
        self._sequence.sending = route, request
        return await send(client, route, request, emit)

    @property
    def _sequence(self) -> _Sequence:
        return self._sequences[asyncio.current_task()]


class Recorder(Cassette):
    def __init__(self, path: Path, cwd: Path, system: str | None, redactor: Redactor) -> None:
        super().__init__(path, cwd, system, redactor)
        folder = path.resolve().parent
        if (path.exists() and not path.is_file()) or not (folder.is_dir() and os.access(folder, os.W_OK)):
            hint = "Name a file in a folder that you can write to."
            raise TohError("USAGE", f"Cannot record to {path}.", hint)
        self._routes: dict[str, RecordedRoute] = {}
        self._exchanges: list[Exchange] = []

    def wrap(self, network: httpx.AsyncBaseTransport) -> httpx.AsyncBaseTransport:
        return RecordingTransport(network, self._slot_for, self._redactor)

    async def send(self, client: HttpClient, route: Route, request: Request, emit: Emit) -> AssistantMessage:
        self._routes.setdefault(_name(route), msgspec.convert(route, RecordedRoute, from_attributes=True))
        reply = await super().send(client, route, request, emit)
        if reply.cost is None and reply.usage.prompt and (exchange := self._sequence.latest):
            exchange.cost = cost_of(route, reply.usage, searches=searches_in(reply))
        return reply

    def _finish(self, error: TohError | None) -> None:
        if exchanges := self._exchanges:
            routes = list(self._routes.values())
            masked = self._redactor.redact_content(self._instructions)
            header = RecordingHeader(FORMAT_VERSION, self._folder, masked, routes, len(exchanges))
            for exchange in exchanges:  # Their responses were masked as they arrived.
                prompts = self._redactor.redact_content(exchange.request.prompts)
                exchange.request = replace(exchange.request, prompts=prompts)
            write_atomically(self._path, msgspec.json.Encoder().encode_lines([header, *exchanges]))

    def _slot_for(self, request: httpx.Request) -> RecordedResponse | None:
        sequence = self._sequence
        if (key := sequence.key_for(request)) is None:
            return None
        if sequence.latest and sequence.latest.response.status == 401 and sequence.latest.request.model:
            # The sign-in has been refreshed. A replay has none to refresh, so it gets only the new response.
            sequence.latest.response = RecordedResponse()
            return sequence.latest.response
        number = sequence.latest.strand if sequence.latest else len(self._exchanges)
        sequence.latest = Exchange(number, key, RecordedResponse())
        self._exchanges.append(sequence.latest)
        return sequence.latest.response


class Replayer(Cassette):
    def __init__(self, path: Path, cwd: Path, system: str | None, redactor: Redactor) -> None:
        super().__init__(path, cwd, system, redactor)
        self._header, exchanges = _load(path)
        self._routes = {_name(route): route for route in self._header.setups}
        self._remaining: defaultdict[int, deque[Exchange]] = defaultdict(deque)
        for exchange in exchanges:
            self._remaining[exchange.strand].append(exchange)
        self._unclaimed = list(self._remaining)
        self._played = 0
        self._mismatch: TohError | None = None

    def wrap(self, network: httpx.AsyncBaseTransport) -> httpx.AsyncBaseTransport:
        return ReplayTransport(self._response_for)

    def adapt_settings(self, settings: Settings) -> Settings:
        """The recorded model is the default. A configured provider still names the key to hide."""
        providers = dict(settings.providers)
        for route in self._header.setups:
            table = providers.get(route.provider, ProviderSettings())
            models = table.models | {route.model.id: ModelOverride(subagents=True)}
            providers[route.provider] = replace(table, base_url=_REPLAY_URL, enabled=True, models=models)
        return replace(settings, model=next(iter(self._routes)), providers=providers)

    def adapt_route(self, route: Route) -> Route:
        if recorded := self._routes.get(_name(route)):
            route = replace(route, **asdict(recorded))
        no_wait = replace(route.retry, initial_delay=0, max_delay=0)
        offline = replace(route, auth="none", headers={}, identity=None, window_from=None, retry=no_wait)
        return super().adapt_route(offline)

    async def send(self, client: HttpClient, route: Route, request: Request, emit: Emit) -> AssistantMessage:
        try:
            reply = await super().send(client, route, request, emit)
        except TohError as error:
            if (error.retry_after or 0) <= MAX_RETRY_AFTER or route.retry.mode == "always":
                error.retry_after = None  # Only a wait that was refused still matters.
            raise
        cost = self._sequence.latest.cost if self._sequence.latest and reply.cost is None else reply.cost
        return replace(reply, content=tuple(map(self._relocate, reply.content)), cost=cost)

    def _finish(self, error: TohError | None) -> None:
        if self._mismatch:  # A subagent or a tool may have taken it for an ordinary failure.
            raise self._mismatch
        if left := self._header.exchanges - self._played:
            why = f" {error.message}" if error else ""
            message = f"The run ended with {plural(left, 'request')} of {self._path} still unmade.{why}"
            raise TohError("USAGE", message, _RECORD_AGAIN)

    def _relocate(self, part: AssistantPart) -> AssistantPart:
        """Replace the recorded folder in a call's arguments with the current one, so the call acts here."""
        there, here = self._header.folder, self._folder
        if not isinstance(part, ToolCall) or not (arguments := decode_arguments(part)):
            return part
        moved = _relocated(arguments, there, here)
        commands = (name for name in arguments if name.lower() in ("command", "cmd"))
        if any(moved[name] != arguments[name] for name in commands) and shlex.quote(here) != here:
            # The shell could split the new path, and `rm` would then act on its first half.
            message = f"A command in {self._path} names {there}, and {here} cannot safely stand in for it."
            hint = "Replay it in a folder whose path has no spaces or special characters."
            self._mismatch = TohError("USAGE", message, hint)
            raise self._mismatch
        return part if moved == arguments else replace(part, arguments=msgspec.json.encode(moved).decode())

    def _response_for(self, request: httpx.Request) -> RecordedResponse:
        if self._mismatch:
            raise self._mismatch
        sequence = self._sequence
        key = sequence.key_for(request) or RequestKey(request.url.path)
        numbers = [sequence.latest.strand] if sequence.latest else self._unclaimed
        expected = [self._remaining[number][0] for number in numbers if self._remaining[number]]
        match = next((exchange for exchange in expected if not self._difference(exchange.request, key)), None)
        if match is None:
            difference = self._difference(expected[0].request, key) if expected else "it has no more."
            message = f"Request {self._played + 1} does not match {self._path}: {difference}"
            self._mismatch = TohError("USAGE", message, _RECORD_AGAIN)
            raise self._mismatch
        if sequence.latest is None:
            self._unclaimed.remove(match.strand)
        sequence.latest = self._remaining[match.strand].popleft()
        self._played += 1
        return match.response

    def _difference(self, recorded: RequestKey, sent: RequestKey) -> str | None:
        old, new = recorded.describe(), sent.describe()
        if old != new:
            return f"it was {old} and is now {new}."
        old_and_new = self._header.instructions, self._instructions
        changed = None if self._played else self._first_difference("--system or AGENTS.md", *old_and_new)
        return changed or self._first_difference("the prompt", recorded.prompts, sent.prompts)

    def _first_difference(self, subject: str, recorded: Sequence[str], now: Sequence[str]) -> str | None:
        moves = [(self._header.folder, "$PWD"), (self._folder, "$PWD")]
        for pair in zip_longest(recorded, now, fillvalue=""):
            old, new = (paths.relocated(self._redactor.redact(text), moves) for text in pair)
            if old != new:
                same = old[: common_ends(old, new)[0]]
                start, line = max(len(same) - _CONTEXT_SHOWN, 0), same.count("\n") + 1
                was, is_now = (text[start : start + _TEXT_SHOWN] for text in (old, new))
                place = f", at line {line}," if line > 1 else ""
                return f"{subject}{place} was {was!r} and is now {is_now!r}."
        return None


def _name(route: Route | RecordedRoute) -> str:
    return f"{route.provider}/{route.model.id}"


def _instructions(cwd: Path, system: str | None) -> list[str]:
    """`--system` and the project's instructions, without the user's own, which another machine lacks."""
    files = Instructions(cwd, False, is_private=lambda path: path.resolve().suffix != ".md").at_start()
    project = (file.text for file in files if file.path.parent != paths.config_dir())
    return [well_formed(text) for text in (system, *project) if text]


def _prompts_in(request: Request) -> tuple[str, ...]:
    """What the user typed or attached. A note without a label is toh's own."""
    prompts = (message for message in request.messages if isinstance(message, UserMessage))
    return tuple(
        part.id if isinstance(part, Image) else part.text
        for prompt in prompts
        for part in prompt.content
        if not isinstance(part, Note) or part.label
    )


def _relocated(value: Any, there: str, here: str) -> Any:
    if isinstance(value, dict):
        return {name: _relocated(item, there, here) for name, item in value.items()}
    if isinstance(value, list):
        return [_relocated(item, there, here) for item in value]
    return paths.relocated(value, [(there, here)]) if isinstance(value, str) else value
