"""The model picker, and the screen for one model's settings, which override the catalog."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Literal

from rich.segment import Segment

from toh_cli.config.settings import ModelOverride, Settings, looks_like_key
from toh_cli.core.errors import TohError
from toh_cli.core.options import THINKING_LEVELS, Thinking, ThinkingLevel
from toh_cli.core.text import plural
from toh_cli.manage import refresh
from toh_cli.manage.models import (
    ListedModel,
    list_models,
    list_providers,
    parse_count,
    parse_price,
    published_model,
    set_model_override,
)
from toh_cli.manage.setup import select_model
from toh_cli.providers.auth import usable_providers
from toh_cli.providers.model_registry import default_model_of, model_of
from toh_cli.providers.provider import Provider, find_provider
from toh_cli.providers.resolve import route_of
from toh_cli.providers.route import Model
from toh_cli.render.formatting import format_tokens
from toh_cli.render.rows import ACCENT, MUTED, Row, Spans, dotted
from toh_cli.render.setup import (
    BADGES,
    changes_text,
    context_window_text,
    guess_remark,
    price_in_words,
    price_text,
)
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Body, Layout, Option
from toh_cli.tui.drawing import BLANK, TextBlock, line, phrase, rule
from toh_cli.tui.pickers import KeyBinding, Picker
from toh_cli.tui.setup_screen import ChatPrompter, Handler, Screen, ScreenItem, done, warning

_QUESTIONS: dict[str, tuple[str, str, Callable[[str], object]]] = {
    "context_window": ("Context window", "In tokens, such as 131072.", parse_count),
    "max_tokens": ("Max output tokens", "The most tokens to ask for in one reply.", parse_count),
    "price": ("Price", "Dollars for a million tokens: IN,OUT or IN,OUT,CACHED.", parse_price),
}

_MIN_WIDTH_FOR_BADGE_NAMES = 96  # Columns. In fewer, a badge is its first letter.
_MIN_WIDTH_FOR_PRICE = 64
_CARD_ROWS = 3
_MIN_HEIGHT_FOR_CARD = 12  # Lines.

PickerAction = Literal["choose", "set default", "edit", "refresh", "all providers"]

_NONE_LISTED = TextBlock("No model is listed. Type its id, or refresh with Ctrl+R.", MUTED)


class _ModelScreen(Screen):
    def __init__(self, chat: Chat, provider: str, id: str) -> None:
        super().__init__(chat)
        self._provider_id, self._id = provider, id

    @property
    def _provider(self) -> Provider:
        return find_provider(self.settings, self._provider_id)

    @property
    def _model(self) -> Model:
        return model_of(self._provider, self._id)

    @property
    def _override(self) -> ModelOverride:
        return self._provider.table.models.get(self._id, ModelOverride())

    async def _save(self, **fields: object) -> None:
        await asyncio.to_thread(set_model_override, f"{self._provider_id}/{self._id}", fields)


class ModelSettingsScreen(_ModelScreen):
    enter_label = "change"

    def title(self) -> str:
        return f"{self._provider_id}/{self._id}"

    def items(self) -> Sequence[ScreenItem]:
        route, override, unset = route_of(self._provider, self._id), self._override, ModelOverride()
        model = route.model

        def item(field: str, label: str, value: str, handler: Handler) -> ScreenItem:
            is_set = getattr(override, field) != getattr(unset, field)
            return ScreenItem(handler, label, value, "yours" if is_set else "", note_style=ACCENT)

        def typed(field: str, value: str) -> ScreenItem:
            return item(field, _QUESTIONS[field][0], value, partial(self._ask_for, field))

        def switch(field: str, label: str, is_on: bool, off: bool | None = False) -> ScreenItem:
            handler = partial(self._save, **{field: off if is_on else True})
            return item(field, label, "yes" if is_on else "no", handler)

        limit = route.max_tokens or route.default_max_tokens
        levels = ", ".join(model.thinking_levels) or "none"
        edit_levels = _LevelsScreen(self.chat, self._provider_id, self._id).run
        return [
            typed("context_window", f"{model.context_window:,}{guess_remark(model)}"),
            typed("max_tokens", f"{limit:,}" if limit else "the provider's own"),
            item("thinking_levels", "Thinking levels", levels, edit_levels),
            item("default_thinking", "Default level", model.default_thinking, self._choose_level),
            switch("images", "Sees images", model.images),
            switch("documents", "Reads documents", model.documents),
            switch("web_search", "Searches the web", route.web_search != "off"),
            switch("subagents", "Open to subagents", model.subagents, None),
            switch("hidden", "Hidden from lists", model.hidden, None),
            typed("price", price_in_words(model.price) if model.price else "unknown"),
            *([ScreenItem(self._reset, "Reset", "Follow the catalog again")] if override != unset else []),
        ]

    async def _ask_for(self, field: str) -> None:
        title, meaning, parse = _QUESTIONS[field]
        saved = getattr(self._override, field)
        amounts = (saved.input, saved.output, saved.cache_read) if field == "price" and saved else (saved,)
        text = await self.prompter.text(
            f"{title} of {self._id}",
            [meaning],
            lambda typed: typed and parse(typed),
            default=",".join(str(amount) for amount in amounts if amount is not None),
            placeholder="Empty follows the catalog",
        )
        if text is not None:
            await self._save(**{field: parse(text) if text else None})

    async def _choose_level(self) -> None:
        model = self._model
        levels: tuple[Thinking, ...] = ("omit", *model.thinking_levels)
        meanings = {"omit": "Leave it to the vendor"}
        options = [
            Option(level, level, meanings.get(level, ""), current=level == model.default_thinking)
            for level in levels
        ]
        if level := await self.chat.view.open(Picker(f"Default level of {self._id}", options)):
            await self._save(default_thinking=level)

    async def _reset(self) -> None:
        if await self.chat.confirm(f"Forget what you set for {self._id}?", (), "Forget it"):
            await asyncio.to_thread(set_model_override, self.title(), {}, reset=True)


class _LevelsScreen(_ModelScreen):
    enter_label = "turn on or off"

    def title(self) -> str:
        return f"Thinking levels of {self._id}"

    def intro(self) -> Body:
        if published_model(self._provider, self._id).thinking_levels:
            return ()
        return [TextBlock("The catalog knows of none. Turn on those that this endpoint accepts.", MUTED)]

    def items(self) -> Sequence[ScreenItem]:
        enabled = self._model.thinking_levels
        published = published_model(self._provider, self._id).thinking_levels
        return [
            ScreenItem(
                partial(self._toggle, level),
                level,
                "✓ on" if level in enabled else "· off",
                "in the catalog" if level in published else "",
            )
            for level in THINKING_LEVELS
        ]

    async def _toggle(self, toggled: ThinkingLevel) -> None:
        wanted = {*self._model.thinking_levels} ^ {toggled}
        await self._save(thinking_levels=[level for level in THINKING_LEVELS if level in wanted])


class ModelOption(Option[ListedModel], frozen=True):
    """Its columns are worked out only for the options in view."""

    def aside(self, width: int) -> Spans:
        model, held = self.value.model, self.value.capabilities
        names = {
            badge: badge if width >= _MIN_WIDTH_FOR_BADGE_NAMES else badge[0].upper() for badge in BADGES
        }
        badges = " ".join(name if badge in held else " " * len(name) for badge, name in names.items())
        price = f"${price_text(model.price)}" if model.price else ""
        columns = f"{badges}{context_window_text(model):>7}" + (
            f"  {price:14}" if width >= _MIN_WIDTH_FOR_PRICE else ""
        )
        return [Segment(f"{_state(self.value)}  {columns}".removeprefix("  "), MUTED)]


class ModelList(Picker[ListedModel]):
    def typed(self, text: str) -> None:
        """`PROVIDER/MODEL` points at that model, although a gateway can have a model with just that id."""
        super().typed(text)
        if "/" in self.query:
            named = (at for at, option in enumerate(self.shown) if option.value.reference == self.query)
            self._list.position = next(named, self._list.position)

    def draw(self, width: int, height: int) -> Layout:
        if height < _MIN_HEIGHT_FOR_CARD:
            return super().draw(width, height)
        above, below = super().draw(width, height - _CARD_ROWS)
        pointed = self._list.selected
        card = _card(pointed.value, width) if pointed else [BLANK] * (_CARD_ROWS - 1)
        return Layout(above, [*below, rule(width), *card])


def model_options(models: Iterable[ListedModel], heading: str, current: str) -> list[Option[ListedModel]]:
    """One provider's models: the newest first, and the deprecated last."""
    return [
        ModelOption(
            listed,
            listed.model.id,
            group=heading,
            keywords=f"{listed.reference} {listed.model.name} {' '.join(listed.capabilities)}",
            current=listed.reference == current,
        )
        for listed in sorted(models, key=_freshness, reverse=True)
    ]


def _card(listed: ListedModel, width: int) -> list[Row]:
    model, price = listed.model, listed.model.price
    abilities = ", ".join(badge for badge in BADGES if badge in listed.capabilities)
    window = f"context {format_tokens(model.context_window)}{guess_remark(model)}"
    peak = ", twice at peak hours" if price and price.doubles_at_peak else ""
    cost = f"{price_in_words(price)} per 1M tokens{peak}" if price else "No price is known"
    name = f"guessed from {model.guessed_from}" if model.guessed_from else model.name
    facts = dotted([phrase(fact, MUTED)] for fact in (abilities, window, name))
    return [line(facts, width), line([Segment(cost, MUTED)], width)]


def _freshness(listed: ListedModel) -> tuple[bool, str]:
    return not listed.model.deprecated, listed.model.released


def _state(listed: ListedModel) -> str:
    if listed.is_default:
        return "default"
    return "hidden" if listed.model.hidden else "deprecated" if listed.model.deprecated else ""


class ModelPicker:
    """Over the usable providers, or over one. `keys` says what each key, Enter among them, asks for."""

    def __init__(
        self,
        chat: Chat,
        title: str,
        keys: Mapping[str, PickerAction],
        *,
        provider: str | None = None,
        query: str = "",
    ) -> None:
        self.action: PickerAction = keys["enter"]  # What the key that closed the list asks for.
        self._chat, self._title, self._provider_id, self._query = chat, title, provider, query
        self._keys: dict[str, PickerAction] = {**keys, "ctrl+r": "refresh"}
        self._everything = self.action == "edit"  # A hidden model must be there to be shown again.
        self._pointed = ""
        self._messages: Body = ()

    async def pick(self) -> ListedModel | None:
        while True:
            chosen, self._messages = await self._show(), ()
            if self.action == "all providers":
                self._everything = not self._everything
            elif self.action == "refresh":
                refreshing = _refresh(self._chat, self._providers())
                self._messages = await self._chat.wait("Refreshing the models", refreshing) or ()
            elif self.action == "edit" and chosen:
                await ModelSettingsScreen(self._chat, chosen.provider, chosen.model.id).run()
            else:
                return chosen

    @property
    def _settings(self) -> Settings:
        return self._chat.agent.settings

    async def _show(self) -> ListedModel | None:
        def close(action: PickerAction, pointed: ListedModel | None) -> None:
            if pointed or action in ("refresh", "all providers"):
                self.action = action
                picker.close(pointed)

        providers, self.action = self._providers(), "choose"
        options = self._options(providers)
        listed = {option.value.reference: option.value for option in options}
        usual = [f"{provider.id}/{default_model_of(provider)}" for provider in providers[:1]]
        likeliest = (self._pointed, current_model(self._chat), *usual)
        labels = {"all providers": "only mine"} if self._everything else {}
        picker = ModelList(
            self._title,
            options,
            body=self._messages or (self._lacking_keys() if options else [_NONE_LISTED]),
            query=self._query,
            placeholder="Type to search, or any model's id",
            empty="Nothing matches." if options else "",
            extra=partial(_free_form, providers, listed),
            actions={
                key: KeyBinding(labels.get(action, action), partial(close, action))
                for key, action in self._keys.items()
            },
            start=next((listed[reference] for reference in likeliest if reference in listed), None),
        )
        del picker.hints["↑↓"]
        picker.hints["Esc"] = "back" if self._provider_id else "cancel"
        chosen = await self._chat.view.open(picker)
        self._query, self._pointed = picker.query, chosen.reference if chosen else ""
        return chosen

    def _lacking_keys(self) -> Body:
        """Says why providers that the user has set up are not in the list."""
        ids = [info.id for info in list_providers(self._settings) if info.enabled and info.needs_key]
        if not ids or self._provider_id or self._everything:
            return ()
        return [warning(f"The key is missing for {', '.join(ids)}. Tab shows those models too.")]

    def _providers(self) -> list[Provider]:
        """The provider in use comes first."""
        in_use = current_model(self._chat).partition("/")[0]
        providers = (
            [find_provider(self._settings, self._provider_id)]
            if self._provider_id
            else usable_providers(self._settings)
        )
        return sorted(providers, key=lambda provider: provider.id != in_use)

    def _options(self, providers: Sequence[Provider]) -> list[Option[ListedModel]]:
        groups: dict[str, list[ListedModel]] = {provider.id: [] for provider in providers}
        usable, current = set(groups), current_model(self._chat)
        for listed in list_models(self._settings, provider=self._provider_id, everything=self._everything):
            groups.setdefault(listed.provider, []).append(listed)
        provider_id, _, id = current.partition("/")
        for provider in providers:
            if provider.id == provider_id and all(each.model.id != id for each in groups[provider_id]):
                # It was typed, or is hidden.
                groups[provider_id].append(ListedModel(provider_id, model_of(provider, id)))
        options: list[Option[ListedModel]] = []
        for provider_id, models in groups.items():
            heading = provider_id if provider_id in usable else f"{provider_id} · not set up"
            options += model_options(models, heading, current)
        return options


async def refresh_models(chat: Chat, _: str) -> None:
    """Refresh the catalog, and the list of the provider in use."""
    in_use = current_model(chat).partition("/")[0]
    providers = [provider for provider in usable_providers(chat.agent.settings) if provider.id == in_use]
    await chat.wait("Refreshing the models", _refresh(chat, providers))


async def _refresh(chat: Chat, providers: Sequence[Provider]) -> Body:
    """One source that fails does not hold up the others. The transcript gets what each one said."""
    client = chat.agent.http
    sources = {"models.dev": partial(refresh.refresh_catalog, client, refresh.MODELS_DEV)} | {
        provider.id: partial(refresh.refresh_provider, client, chat.agent.settings, provider.id)
        for provider in providers
    }
    failed, added = [], 0

    async def refresh_one(name: str) -> None:
        nonlocal added
        try:
            changes = await sources[name]()
        except TohError as error:
            failed.append(name)
            chat.note(warning(f"{name} was not refreshed.", error.message))
        else:
            added += len(changes.added)
            kept = [f"A new host for {id} is ignored, to keep its key safe." for id in changes.kept_hosts]
            chat.note(done(f"{name} lists {changes_text(changes)}", kept))

    await asyncio.gather(*map(refresh_one, sources))
    if failed:
        headline = f"The refresh failed for {', '.join(failed)}."
        return [warning(headline, "Any model's id can still be typed.")]
    if added:
        return [done(f"Refreshed, with {plural(added, 'new model')}.")]
    return [done("Refreshed; no model is new.")]


async def switch_model(chat: Chat, chosen: ListedModel, *, as_default: bool) -> None:
    chat.agent.set_model(chosen.reference)
    await select_model(ChatPrompter(chat), chosen.reference, as_default=as_default)


def current_model(chat: Chat) -> str:
    """`PROVIDER/MODEL`, or nothing while none is chosen."""
    try:
        return chat.agent.selection.reference
    except TohError:
        return ""


def _free_form(
    providers: Sequence[Provider], listed: Mapping[str, ListedModel], typed: str
) -> list[Option[ListedModel]]:
    """The typed text as an id: of the provider that it starts with, else of each."""
    if " " in typed or looks_like_key(typed):
        return []
    provider_id, slash, rest = typed.partition("/")
    of_named_provider = [(provider, rest) for provider in providers if slash and provider.id == provider_id]
    candidates = of_named_provider or [(provider, typed) for provider in providers]
    return [
        Option(
            ListedModel(provider.id, model_of(provider, id)),
            f"Use {id}",
            note=f"on {provider.id}",
            group="Not listed",
        )
        for provider, id in candidates
        if id and f"{provider.id}/{id}" not in listed
    ]
