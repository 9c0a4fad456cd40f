"""The model picker, and the screen for one model's settings, which override the catalog."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal

from rich.segment import Segment

from toh_cli.config.settings import ModelOverride, Settings, looks_like_key
from toh_cli.core.errors import TohError
from toh_cli.core.options import THINKING_LEVELS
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
from toh_cli.render.rows import ACCENT, MUTED, Block, Row, Spans, dotted
from toh_cli.render.setup import (
    BADGES,
    changes_text,
    context_window_text,
    guess_remark,
    price_in_words,
    price_text,
)
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Body, Field, Layout
from toh_cli.tui.drawing import BLANK, TextBlock, key_name, line, phrase, rule
from toh_cli.tui.pickers import Option, Picker, named_options
from toh_cli.tui.setup_screen import ChatPrompter, Item, Page, done, run_page, warning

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


class ModelPicker(Picker[ListedModel]):
    """Over the usable providers, or over one. `keys` says what each key, Enter among them, asks for."""

    def __init__(
        self,
        chat: Chat,
        title: str,
        keys: Mapping[str, PickerAction],
        provider: str | None = None,
        query: str = "",
    ) -> None:
        self._chat, self._provider_id = chat, provider
        self._actions: dict[str, PickerAction] = {**keys, "ctrl+r": "refresh"}
        self._everything = keys["enter"] == "edit"  # A hidden model must be there to be shown again.
        self._providers: list[Provider] = []
        self._listed: dict[str, ListedModel] = {}  # By reference.
        self.action: PickerAction | None = None  # What the key that closed the list asks for.
        super().__init__(title, (), extra=self._free_form)
        self.query = query
        self.keys |= {key: partial(self._close_for, action) for key, action in self._actions.items()}

    async def pick(self) -> ListedModel | None:
        chosen, messages = None, list[Block]()
        while True:
            self._load(chosen.reference if chosen else "", messages)
            chosen, messages = await self._chat.view.open(self.reopened()), []
            if self.action == "all providers":
                self._everything = not self._everything
            elif self.action == "refresh":
                outcome = await self._chat.wait(
                    "Refreshing the models", _refresh(self._chat, self._providers)
                )
                messages = [outcome] if outcome else []
            elif self.action == "edit" and chosen:
                await run_page(self._chat, _ModelSettings(self._chat, chosen).page)
            else:
                return chosen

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
        card = _card(self.pointed, width) if self.pointed else [BLANK] * (_CARD_ROWS - 1)
        return Layout(above, [*below, rule(width), *card])

    def _close_for(self, action: PickerAction) -> None:
        if self.pointed or action in ("refresh", "all providers"):
            self.action = action
            self.close(self.pointed)

    def _load(self, pointed: str, messages: Body) -> None:
        """Read the models as they are now. The provider in use comes first."""
        settings, current = self._chat.agent.settings, current_model(self._chat)
        found = (
            [find_provider(settings, self._provider_id)] if self._provider_id else usable_providers(settings)
        )
        self._providers = sorted(found, key=lambda provider: provider.id != current.partition("/")[0])
        options = [*self._model_options(settings, current)]
        self._listed = {option.value.reference: option.value for option in options}
        usual = [f"{provider.id}/{default_model_of(provider)}" for provider in self._providers[:1]]
        likeliest = (self._listed[each] for each in (pointed, current, *usual) if each in self._listed)
        self.set_options(options, next(likeliest, None))
        self.body.replace(messages or (self._lacking_keys(settings) if options else [_NONE_LISTED]))
        self.field = Field(self.query, "Type to search, or any model's id")
        self.action, self.empty = None, "Nothing matches." if options else ""
        self.hints = {key_name(key): action for key, action in self._actions.items()}
        if self._everything and "Tab" in self.hints:
            self.hints["Tab"] = "only mine"
        self.hints["Esc"] = "back" if self._provider_id else "cancel"

    def _model_options(self, settings: Settings, current: str) -> Iterator[Option[ListedModel]]:
        """Of each provider the newest come first, and the deprecated last."""
        usable = {provider.id: provider for provider in self._providers}
        groups: dict[str, list[ListedModel]] = {id: [] for id in usable}
        for listed in list_models(settings, provider=self._provider_id, everything=self._everything):
            groups.setdefault(listed.provider, []).append(listed)
        in_use, _, id = current.partition("/")
        if in_use in usable and all(each.model.id != id for each in groups[in_use]):  # Typed, or hidden.
            groups[in_use].append(ListedModel(in_use, model_of(usable[in_use], id)))
        for provider, models in groups.items():
            group = provider if provider in usable else f"{provider} · not set up"
            models.sort(key=lambda each: (not each.model.deprecated, each.model.released), reverse=True)
            for each in models:
                words = f"{each.reference} {each.model.name} {' '.join(each.capabilities)}"
                yield ModelOption(
                    each, each.model.id, group=group, keywords=words, current=each.reference == current
                )

    def _lacking_keys(self, settings: Settings) -> Body:
        """Says why providers that the user has set up are not in the list."""
        ids = [info.id for info in list_providers(settings) if info.enabled and info.needs_key]
        if not ids or self._provider_id or self._everything:
            return ()
        return [warning(f"The key is missing for {', '.join(ids)}. Tab shows those models too.")]

    def _free_form(self, typed: str) -> list[Option[ListedModel]]:
        """The typed text as an id: of the provider that it starts with, else of each."""
        if " " in typed or looks_like_key(typed):
            return []
        name, slash, rest = typed.partition("/")
        named = [(each, rest) for each in self._providers if slash and each.id == name]
        return [
            Option(ListedModel(each.id, model_of(each, id)), f"Use {id}", "", f"on {each.id}", "Not listed")
            for each, id in named or [(each, typed) for each in self._providers]
            if id and f"{each.id}/{id}" not in self._listed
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


def _state(listed: ListedModel) -> str:
    if listed.is_default:
        return "default"
    return "hidden" if listed.model.hidden else "deprecated" if listed.model.deprecated else ""


class _ModelSettings:
    def __init__(self, chat: Chat, listed: ListedModel) -> None:
        self._chat, self._provider_id, self._id = chat, listed.provider, listed.model.id
        self._reference = listed.reference

    @property
    def _provider(self) -> Provider:
        return find_provider(self._chat.agent.settings, self._provider_id)

    def page(self) -> Page:
        provider, unset = self._provider, ModelOverride()
        route, override = route_of(provider, self._id), provider.table.models.get(self._id, unset)
        model = route.model

        def item(field: str, label: str, value: str, run: Callable[[], Awaitable[object]]) -> Item:
            is_set = getattr(override, field) != getattr(unset, field)
            return Item(run, label, value, "yours" if is_set else "", note_style=ACCENT)

        def typed(field: str, value: str) -> Item:
            return item(field, _QUESTIONS[field][0], value, partial(self._ask_for, field, override))

        def switch(field: str, label: str, is_on: bool, off: bool | None = False) -> Item:
            return item(
                field, label, "yes" if is_on else "no", partial(self._save, field, off if is_on else True)
            )

        limit = route.max_tokens or route.default_max_tokens
        levels = ", ".join(model.thinking_levels) or "none"
        items = [
            typed("context_window", f"{model.context_window:,}{guess_remark(model)}"),
            typed("max_tokens", f"{limit:,}" if limit else "the provider's own"),
            item(
                "thinking_levels", "Thinking levels", levels, partial(run_page, self._chat, self._levels_page)
            ),
            item(
                "default_thinking", "Default level", model.default_thinking, partial(self._ask_level, model)
            ),
            switch("images", "Sees images", model.images),
            switch("documents", "Reads documents", model.documents),
            switch("web_search", "Searches the web", route.web_search != "off"),
            switch("subagents", "Open to subagents", model.subagents, None),
            switch("hidden", "Hidden from lists", model.hidden, None),
            typed("price", price_in_words(model.price) if model.price else "unknown"),
            *([Item(self._reset, "Reset", "Follow the catalog again")] if override != unset else []),
        ]
        return Page(self._reference, items, enter="change")

    def _levels_page(self) -> Page:
        enabled = model_of(self._provider, self._id).thinking_levels
        published = published_model(self._provider, self._id).thinking_levels
        items = []
        for level in THINKING_LEVELS:
            toggled = [each for each in THINKING_LEVELS if (each in enabled) != (each == level)]
            state, note = (
                "✓ on" if level in enabled else "· off",
                "in the catalog" if level in published else "",
            )
            items.append(Item(partial(self._save, "thinking_levels", toggled), level, state, note))
        intro = TextBlock("The catalog knows of none. Turn on those that this endpoint accepts.", MUTED)
        return Page(f"Thinking levels of {self._id}", items, None if published else intro, "turn on or off")

    async def _save(self, field: str, value: object) -> None:
        await asyncio.to_thread(set_model_override, self._reference, {field: value})

    async def _ask_for(self, field: str, override: ModelOverride) -> None:
        title, meaning, parse = _QUESTIONS[field]
        saved = getattr(override, field)
        amounts = (saved.input, saved.output, saved.cache_read) if field == "price" and saved else (saved,)
        text = await ChatPrompter(self._chat).text(
            f"{title} of {self._id}",
            [meaning],
            lambda typed: typed and parse(typed),
            default=",".join(str(amount) for amount in amounts if amount is not None),
            placeholder="Empty follows the catalog",
        )
        if text is not None:
            await self._save(field, parse(text) if text else None)

    async def _ask_level(self, model: Model) -> None:
        levels = {"omit": "Leave it to the vendor"} | dict.fromkeys(model.thinking_levels, "")
        picker = Picker(f"Default level of {self._id}", named_options(levels, model.default_thinking))
        if level := await self._chat.view.open(picker):
            await self._save("default_thinking", level)

    async def _reset(self) -> None:
        if await self._chat.confirm(f"Forget what you set for {self._id}?", (), "Forget it"):
            await asyncio.to_thread(set_model_override, self._reference, {}, reset=True)


async def refresh_models(chat: Chat, _: str) -> None:
    """Refresh the catalog, and the list of the provider in use."""
    in_use = current_model(chat).partition("/")[0]
    providers = [provider for provider in usable_providers(chat.agent.settings) if provider.id == in_use]
    await chat.wait("Refreshing the models", _refresh(chat, providers))


async def _refresh(chat: Chat, providers: Sequence[Provider]) -> Block:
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
            chat.note(done(f"{name} lists {changes_text(changes)}", *kept))

    await asyncio.gather(*map(refresh_one, sources))
    if failed:
        return warning(f"The refresh failed for {', '.join(failed)}.", "Any model's id can still be typed.")
    return done(f"Refreshed, with {plural(added, 'new model')}." if added else "Refreshed; no model is new.")


async def switch_model(chat: Chat, chosen: ListedModel, *, as_default: bool) -> None:
    chat.agent.set_model(chosen.reference)
    await select_model(ChatPrompter(chat), chosen.reference, as_default=as_default)


def current_model(chat: Chat) -> str:
    """`PROVIDER/MODEL`, or nothing while none is chosen."""
    try:
        return chat.agent.selection.reference
    except TohError:
        return ""
