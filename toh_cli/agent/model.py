"""Which model a conversation uses, the calls to it, and what those cost."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

from toh_cli.agent.tokens import ContextUsage, estimate_message
from toh_cli.config.project import settings_for
from toh_cli.config.settings import Settings
from toh_cli.core.errors import TohError, suggest
from toh_cli.core.events import Emit, Notice, Retrying
from toh_cli.core.messages import AssistantMessage, Usage
from toh_cli.core.options import Options, Thinking, ToolSet, clamp_thinking
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import sentence
from toh_cli.net.classify import window_stated_in
from toh_cli.net.client import HttpClient
from toh_cli.providers.auth import request_headers
from toh_cli.providers.model_registry import unknown_model_hint
from toh_cli.providers.provider import find_provider
from toh_cli.providers.resolve import choose_model, resolve_route, split_model, with_served_window
from toh_cli.providers.route import Route, cost_of, searches_in
from toh_cli.sessions.session import ModelSelection, Session
from toh_cli.transports.history import HistoryCache
from toh_cli.transports.request import Request
from toh_cli.transports.send import retry_delay, send

if TYPE_CHECKING:
    from toh_cli.agent.recording import Cassette

logger = logging.getLogger(__name__)

Completion = tuple[AssistantMessage, Route]  # A reply, and the route of the attempt that succeeded.


class ModelResolver:
    """Turns the options, the session and the settings into the route of a request."""

    def __init__(
        self, cwd: Path, options: Options, stored: ModelSelection | None, cassette: Cassette | None
    ) -> None:
        self.cassette = cassette
        self._cwd = cwd
        self._options = options
        self._stored = stored
        self._selection: ModelSelection | None = None
        self._default: ModelSelection | None = None  # The selection as first chosen, before any change.
        self._served_windows: dict[str, int] = {}
        self._notices: dict[Notice, bool] = {}  # Whether each has been shown; none is shown twice.
        self.settings = self._read_settings()

    def reload_settings(self) -> Settings:
        """The settings as they are now, or the last good ones while an edit has broken them."""
        try:
            self.settings = self._read_settings()
        except TohError as error:
            self.notify(f"{sentence(error.message)} The last good settings stay in use.")
        return self.settings

    @property
    def selection(self) -> ModelSelection:
        """Chosen on first use, so that a chat can open before any provider is set up."""
        if self._selection is None:
            self._selection = self._default = self._first_selection()
        return self._selection

    def check_options(self, redactor: Redactor) -> None:
        """Raise now if the options name a provider, model or thinking level that cannot be used."""
        try:
            # Without its provider, an attempt's model is known only when the turn starts.
            attempt_models = (name for name in self._options.get("attempt_model") or () if "/" in name)
            for reference in (*(self._options.get("fallback_model") or ()), *attempt_models):
                self.route(reference)
            if any(self._options.get(name) for name in ("provider", "model", "thinking")):
                self.route()
        except TohError as error:
            if error.reason != "NO_MODEL":  # A chat can still set one up.
                raise error.redact(redactor) from None

    def select(self, reference: str) -> None:
        """Switch model. The thinking level is kept, and clamped to what the model has."""
        self.route(reference)
        earlier = self._selection or self._stored
        thinking = earlier.thinking if earlier else None
        self._selection = ModelSelection(*split_model(reference), thinking, self._tool_set)

    def set_thinking(self, level: Thinking | None) -> None:
        if level:
            _require_level(self.route(), level)
        self._selection = replace(self.selection, thinking=level)

    def restore(self, selection: ModelSelection | None) -> None:
        """Go back to an earlier selection, or to another session's if that has one."""
        self._selection = selection or self._selection

    def start_from(self, stored: ModelSelection | None) -> None:
        """Choose the model as at start-up, where the options take priority over the `stored` selection."""
        self._stored, self._selection = stored, None

    def reset_default(self) -> None:
        """Choose again from the settings, unless the user has chosen since."""
        if self._selection is self._default:
            self._selection = None

    def route(self, reference: str | None = None) -> Route:
        """The route to `reference` or the selected model. Settings are reread, so an edit applies at once."""
        self.reload_settings()
        route = self._resolve(reference or self.selection.reference)
        # A resumed session has been told already, and a replay uses the model that was recorded.
        is_known = self.cassette or (self._stored and self._stored.reference == route.reference)
        if route.model.window_is_guess and not is_known:
            self._notify_of_guess(route)
        return route

    async def probe_window(self, client: HttpClient, route: Route) -> Route:
        """Ask a local server for the context window that it has loaded the model with."""
        if self._served_windows.pop(route.reference, None):
            route = self._resolve(route.reference)
        served = await with_served_window(client, route)
        if served.model != route.model:
            self._served_windows[route.reference] = served.model.context_window
        return served

    def narrow_window(self, route: Route, window: int) -> None:
        """Use the context window that the endpoint has stated in a refusal, until the next turn."""
        self._served_windows[route.reference] = window
        size = f"a context window of only {window:,} tokens"
        self.notify(f"{route.provider} serves {route.model.id} with {size}.")

    def fallback_models(self) -> Sequence[str]:
        return self._options.get("fallback_model") or self.settings.fallback_models

    def subagent_models(self) -> list[str]:
        """The models that the user has allowed for subagents."""
        enabled = ((name, table) for name, table in self.settings.providers.items() if table.enabled)
        return [
            f"{name}/{id}" for name, table in enabled for id, model in table.models.items() if model.subagents
        ]

    def take_notices(self) -> list[Notice]:
        new = [notice for notice, is_shown in self._notices.items() if not is_shown]
        self._notices.update(dict.fromkeys(new, True))
        return new

    def notify(self, text: str) -> None:
        """Queue a notice, unless it has been given before."""
        if text:
            self._notices.setdefault(Notice(text), False)

    def _notify_of_guess(self, route: Route) -> None:
        if hint := unknown_model_hint(find_provider(self.settings, route.provider), route.model):
            self._notices.setdefault(Notice(hint.advice, replace(hint, advice="")), False)

    @property
    def _tool_set(self) -> ToolSet | None:
        earlier = self._selection or self._stored
        return self._options.get("tool_set") or (earlier.tool_set if earlier else None)

    def _resolve(self, reference: str) -> Route:
        provider, model = split_model(reference)
        web_search, tool_set = self._options.get("web_search"), self._tool_set
        route = resolve_route(self.settings, provider, model, web_search=web_search, tool_set=tool_set)
        if window := self._served_windows.get(reference):
            route = route.with_window(window)
        return self.cassette.adapt_route(route) if self.cassette else route

    def _read_settings(self) -> Settings:
        settings, notices = settings_for(self._cwd)
        for notice in notices:
            self._notices.setdefault(notice, False)
        return self.cassette.adapt_settings(settings) if self.cassette else settings

    def _first_selection(self) -> ModelSelection:
        provider, model, stored = self._options.get("provider"), self._options.get("model"), self._stored
        if stored and model is None and provider in (None, stored.provider):
            provider, model = stored.provider, stored.model
        elif stored and provider is None and model and "/" not in model:
            provider = stored.provider
        choice = choose_model(self.settings, provider, model)
        self.notify(choice.notice)
        if thinking := self._options.get("thinking"):
            _require_level(self._resolve(f"{choice.provider}/{choice.model}"), thinking)
        elif stored:
            thinking = stored.thinking
        return ModelSelection(choice.provider, choice.model, thinking, self._tool_set)


class UsageTracker:
    """What a turn has spent, with its summaries, searches and subagents."""

    def __init__(self, budget: float | None = None) -> None:
        self.usage = Usage()
        self.is_estimate = False  # Whether the cost rests on an old price, or on tokens that toh counted.
        self._budget = budget
        self._total = 0.0
        self._is_priced: bool | None = None

    @property
    def cost(self) -> float | None:
        """None unless the price of everything is known, since a partial sum would mislead."""
        return round(self._total, 10) if self._is_priced else None

    def add(self, usage: Usage, cost: float | None) -> None:
        self.usage += usage
        self._total += cost or 0.0
        self._is_priced = cost is not None and self._is_priced is not False

    def require_price(self, route: Route) -> None:
        if self._budget is not None and route.model.price is None:
            name = route.reference
            hint = suggest("Give it one with {}.", f"toh models set {name} --price IN,OUT")
            message = f"--max-cost cannot be enforced, because {name} has no known price."
            raise TohError("USAGE", message, hint)

    def check_budget(self) -> None:
        if self._budget is not None and self._total >= self._budget:
            raise TohError("MAX_COST", f"Stopped at ${self._total:.4f}; the budget was ${self._budget:g}.")


class ModelClient(Struct, frozen=True, kw_only=True):
    """Calls one model, with retries and accounting."""

    http: HttpClient
    resolver: ModelResolver
    tracker: UsageTracker
    session: Session  # A subagent's is its parent's.
    reference: str | None = None  # PROVIDER/MODEL. None follows the resolver's selection.
    thinking: Thinking | None = None  # None is the model's default.
    max_tokens: int | None = None
    may_search: bool = True  # Whether a provider that searches the web itself is asked to.
    fallbacks: dict[str, Route] = field(default_factory=dict)  # By the reference that failed this turn.
    history_cache: HistoryCache = field(default_factory=HistoryCache)

    def resolve(self) -> Route:
        route = self.resolver.route(self.reference)
        while fallback := self.fallbacks.get(route.reference):
            route = self.resolver.route(fallback.reference)
        return route

    async def complete(self, request: Request, size: ContextUsage, emit: Emit, route: Route) -> Completion:
        """The reply, priced and counted. `route` serves the first attempt; each retry resolves its own."""
        attempt = 0
        while True:
            attempt += 1
            route = self.resolve() if attempt > 1 or route.reference in self.fallbacks else route
            route = route if self.may_search else replace(route, web_search="off")
            fitted = self._fit(request, route, size)
            try:
                return await self._attempt(route, fitted, size, emit), route
            except TohError as error:
                if window := _window_too_small_for_output(error, route, fitted):
                    self.resolver.narrow_window(route, window)
                    if size.tokens < window / 2:  # A lower output limit will do, with no need for a summary.
                        continue
                if error.usage.prompt:
                    self.tracker.add(error.usage, cost_of(route, error.usage))
                delay = retry_delay(error, attempt, route.retry)
                logger.debug("attempt %d failed: %s", attempt, error.reason)
                if delay is None and not await self._fall_back(route, error, emit):
                    raise
                self.tracker.check_budget()
                emit(Retrying(attempt, round(delay or 0.0, 3), error.redact(self.http.redactor).failure))
                attempt = 0 if delay is None else attempt  # A fallback has retries of its own.
            await asyncio.sleep(delay or 0)

    async def _fall_back(self, failed: Route, error: TohError, emit: Emit) -> bool:
        """Put the next usable fallback model in the place of one that is down, overloaded or missing."""
        if not (error.is_retried or error.reason == "PROVIDER_MODEL_NOT_FOUND"):
            return False
        for reference in self.resolver.fallback_models():
            try:
                route = self.resolver.route(reference)
                await request_headers(self.http, route)
                route = await self.resolver.probe_window(self.http, route)
            except TohError as problem:
                emit(Notice(f"Cannot fall back to {reference}. {problem.redact(self.http.redactor).message}"))
                continue
            if route.reference in (failed.reference, *self.fallbacks):  # Already failed in this turn.
                continue
            self.fallbacks[failed.reference] = route
            emit(Notice(f"{failed.reference} did not answer, so this turn goes on with {reference}."))
            return True
        return False

    def max_output_tokens(self, route: Route) -> int | None:
        """The output limit that the user or the preset has chosen, if any."""
        limit = self.max_tokens or route.max_tokens
        return limit and min(limit, route.model.max_output_tokens or limit)

    def _fit(self, request: Request, route: Route, size: ContextUsage) -> Request:
        limit = min(filter(None, (request.max_tokens, self.max_output_tokens(route))), default=None)
        is_default_limit, limit = not limit, limit or route.default_max_tokens
        room = size.output_room(route.model.context_window)
        return replace(
            request,
            thinking=thinking_level(route, self.thinking),
            shows_reasoning=route.shows_reasoning and self.thinking not in ("omit", "off"),
            max_tokens=limit and min(limit, room),
            is_default_limit=is_default_limit,
            room=room,
            session_id=self.session.id,
            refusal=self.session.refusals.get(route.origin),
            # A request outside the conversation can end after its session has been closed.
            on_refusal=None if request.purpose in ("aside", "other") else self.session.append,
            history_cache=self.history_cache,
        )

    async def _attempt(
        self, route: Route, request: Request, size: ContextUsage, emit: Emit
    ) -> AssistantMessage:
        self.tracker.require_price(route)
        logger.debug(
            "request provider=%s model=%s api=%s thinking=%s max_tokens=%s web_search=%s tools=%s",
            *(route.provider, route.model.id, route.api, request.thinking, request.max_tokens),
            *(route.web_search, ",".join(f"function:{tool.name}" for tool in request.tools)),
        )
        started, cassette = time.monotonic(), self.resolver.cassette
        reply = await (cassette.send if cassette else send)(self.http, route, request, emit)
        logger.debug("reply in %.3f s: stop=%s %s", time.monotonic() - started, reply.stop, reply.usage)
        if reply.cost is None:
            # An endpoint that reports no usage must not look free, or a budget would never be reached.
            usage = reply.usage
            if not usage.prompt:
                usage = Usage(input=size.tokens, output=estimate_message(reply))
            cost = cost_of(route, usage, searches=searches_in(reply))
            is_estimate = cost is not None and (route.price_is_stale or not reply.usage.prompt)
            reply = replace(reply, cost=cost, cost_is_estimate=is_estimate)
            self.tracker.is_estimate |= is_estimate
        self.tracker.add(reply.usage, reply.cost)
        return reply


def thinking_level(route: Route, wanted: Thinking | None) -> Thinking:
    model = route.model
    if wanted == "off" and route.quirks.any_model_takes_off and model.source != "bundled":
        return clamp_thinking(wanted, model.thinking_levels or ("off",))
    return clamp_thinking(wanted, model.thinking_levels) if wanted else model.default_thinking


def _require_level(route: Route, level: Thinking) -> None:
    levels = route.model.thinking_levels or ("off",)
    if level != "omit" and level not in levels:
        name = route.reference
        hint = suggest("To add levels, run {}.", f"toh models set {name} --thinking-levels ...")
        message = f"{name} has no thinking level {level!r}."
        raise TohError("UNSUPPORTED_REASONING_EFFORT", message, hint.after(f"Use {', '.join(levels)}."))


def _window_too_small_for_output(error: TohError, route: Route, request: Request) -> int | None:
    """The smaller window that a gateway really serves, if its refusal also quotes the output limit."""
    window = window_stated_in(error)
    quotes_limit = request.max_tokens and re.search(rf"\b{request.max_tokens}\b", error.detail)
    return window if window and quotes_limit and window < route.model.context_window else None
