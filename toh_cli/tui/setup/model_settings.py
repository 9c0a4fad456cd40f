"""The screen for one model's settings, which override the catalog."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from toh_cli.config.settings import ModelOverride
from toh_cli.core.options import THINKING_LEVELS, Thinking, ThinkingLevel
from toh_cli.manage.models import parse_count, parse_price, published_model, set_model_override
from toh_cli.providers.model_registry import model_of
from toh_cli.providers.provider import Provider, find_provider
from toh_cli.providers.resolve import route_of
from toh_cli.providers.route import Model
from toh_cli.render.rows import ACCENT, MUTED
from toh_cli.render.setup import guess_remark, price_in_words
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Body, Option, confirmation
from toh_cli.tui.drawing import TextBlock
from toh_cli.tui.pickers import Picker
from toh_cli.tui.setup.screen import Handler, Screen, ScreenItem

_QUESTIONS: dict[str, tuple[str, str, Callable[[str], object]]] = {
    "context_window": ("Context window", "In tokens, such as 131072.", parse_count),
    "max_tokens": ("Max output tokens", "The most tokens to ask for in one reply.", parse_count),
    "price": ("Price", "Dollars for a million tokens: IN,OUT or IN,OUT,CACHED.", parse_price),
}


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
        if await self.chat.view.open(confirmation(f"Forget what you set for {self._id}?", (), "Forget it")):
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
