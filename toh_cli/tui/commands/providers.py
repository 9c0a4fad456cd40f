"""`/providers` and `/logout`: the user's providers, each with its key, models and settings."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import get_args

import msgspec
from rich.segment import Segment

from toh_cli.config.settings import ProviderApi
from toh_cli.core.messages import Json
from toh_cli.core.options import AuthKind
from toh_cli.core.text import plural
from toh_cli.manage import setup
from toh_cli.manage.endpoints import SmokeResult, smoke_test
from toh_cli.manage.login import log_out, sign_in_title
from toh_cli.manage.models import ProviderInfo, describe_provider, list_models, list_providers
from toh_cli.manage.providers import (
    check_removable,
    checked_draft,
    edit_provider,
    parse_header,
    remove_provider,
    set_enabled,
)
from toh_cli.providers.auth import configured_providers, has_stored_key
from toh_cli.providers.provider import find_provider
from toh_cli.render.rows import MUTED, Block, Row, literal, wrap
from toh_cli.render.setup import MARKS, milliseconds, smoke_verdict
from toh_cli.tui.chat import Chat, preflight_error
from toh_cli.tui.commands.models import ModelPicker, PickerAction, current_model, switch_model
from toh_cli.tui.commands.setup import ConnectScreen, host_label, import_providers, status_of
from toh_cli.tui.dialogs import Body, Option, Pager
from toh_cli.tui.drawing import TextBlock
from toh_cli.tui.pickers import Picker
from toh_cli.tui.setup_screen import ChatPrompter, Outcome, Screen, ScreenItem, done, warning

_TEXT_FIELDS = {
    "name": ("Name", "What lists call it. Its id stays as it is."),
    "base_url": ("URL", "A key serves only the host that it was given for."),
    "key_env": ("Key variable", "The name of an environment variable that holds the key."),
}
_CHOICE_FIELDS = {"api": ("Wire API", get_args(ProviderApi)), "auth": ("Authentication", get_args(AuthKind))}
_SIGNED_OUT = ("MISSING_CREDENTIAL", "AUTH", "SIGN_IN_FAILED")
_REMEDIES = {
    "MISSING_CREDENTIAL": "Give it a key under Key.",
    "AUTH": "The provider refused the key. Replace it under Key.",
    "NO_MODEL": "Type a model's id under Models.",
    "PROVIDER_MODEL_NOT_FOUND": "The provider lacks this model. Refresh the list under Models, with Ctrl+R.",
    "PROVIDER_PROTOCOL_MISMATCH": "Check the URL and the wire API.",
    "HTTP_404": "Check the URL and the wire API.",
}


async def providers(chat: Chat, id: str) -> None:
    await (ProviderScreen(chat, id) if id else _ProvidersScreen(chat)).run()
    if lack := preflight_error(chat.agent):
        chat.note(warning(lack.message, "/model chooses a model that works."))


class _ProvidersScreen(Screen):
    enter_label = "open"
    escape_label = "close"

    def title(self) -> str:
        return "Providers"

    def intro(self) -> Body:
        if list_providers(self.settings):
            return ()
        return [TextBlock("No provider is set up yet. Add one, or import those of another program.", MUTED)]

    def items(self) -> Sequence[ScreenItem]:
        items: list[ScreenItem] = []
        for info in list_providers(self.settings):
            note, style = status_of(info)
            handler = ProviderScreen(self.chat, info.id).run
            items.append(
                ScreenItem(handler, info.name, host_label(info), note, keywords=info.id, note_style=style)
            )
        return [
            *items,
            ScreenItem(self._add, "+ Add a provider", "A vendor, a URL or a local server"),
            ScreenItem(partial(import_providers, self.chat), "+ Import", "From another program, or a file"),
        ]

    async def _add(self) -> None:
        screen = ConnectScreen(self.chat, "Add a provider")
        await screen.run()
        if screen.provider:
            await ProviderScreen(self.chat, screen.provider).run()


async def delete_key(chat: Chat, id: str) -> None:
    settings = chat.agent.settings
    provider = find_provider(settings, id)
    if provider.auth == "oauth":
        is_sure = await chat.confirm(f"Sign out of {provider.name}?", (), "Sign out", "Stay signed in")
    else:
        is_sure = await chat.confirm(f"Delete the stored key of {provider.name}?", (), "Delete it", "Keep it")
    if is_sure and (notes := await chat.wait("Logging out", log_out(chat.agent.http, settings, id))):
        ChatPrompter(chat).notify(*notes)


async def logout(chat: Chat, id: str) -> None:
    providers = [
        provider for provider in configured_providers(chat.agent.settings) if has_stored_key(provider)
    ]
    options = [Option(provider.id, provider.id, provider.name) for provider in providers]
    if chosen := id or await chat.view.open(Picker("Log out of", options, empty="No key is stored.")):
        await delete_key(chat, chosen)


class _ProviderEditor(Screen):
    def __init__(self, chat: Chat, id: str) -> None:
        super().__init__(chat)
        self._id = id

    @property
    def _info(self) -> ProviderInfo:
        return describe_provider(self.settings, self._id)

    def _check(self, fields: Json) -> None:
        checked_draft(self.settings, self._id, fields)

    async def _save(self, fields: Json) -> None:
        if notes := await edit_provider(self._id, fields):
            self.messages = [warning(f"Changed {self._id}.", *notes)]


class ProviderScreen(_ProviderEditor):
    def title(self) -> str:
        name = self._info.name
        return name if name.casefold() == self._id.casefold() else f"{name} ({self._id})"

    def intro(self) -> Body:
        info = self._info
        if not info.enabled:
            return [warning("It is disabled, so its models cannot be used.")]
        lack = "is signed out" if info.auth == "oauth" else "has no key"
        return [warning(f"It {lack}, so its models cannot be used.")] if info.needs_key else []

    def items(self) -> Sequence[ScreenItem]:
        info, provider = self._info, find_provider(self.settings, self._id)
        models = plural(len(list_models(self.settings, provider=self._id, everything=True)), "model")

        def typed(field: str, value: str) -> ScreenItem:
            return ScreenItem(partial(self._ask_for, field), _TEXT_FIELDS[field][0], value)

        def chosen(field: str, value: str) -> ScreenItem:
            return ScreenItem(partial(self._choose, field, value), _CHOICE_FIELDS[field][0], value)

        signs_in, access = info.auth == "oauth", []
        if provider.takes_key and not signs_in:
            access.append(ScreenItem(partial(setup.set_key, self.prompter, self._id), "Key", _key_text(info)))
        if title := sign_in_title(provider):
            access.append(
                ScreenItem(partial(setup.sign_in, self.prompter, self._id), "Account", info.account or title)
            )
        test = [ScreenItem(self._test, "Test", "One tiny request")]
        items = [
            *(access + test if info.needs_key else test + access),
            ScreenItem(self._edit_models, "Models", f"{models}, and their settings"),
            typed("base_url", info.base_url or "missing or invalid"),
            chosen("api", info.api),
            chosen("auth", info.auth),
            *([] if signs_in else [typed("key_env", ", ".join(info.key_variables) or "none")]),
            ScreenItem(_HeadersScreen(self.chat, self._id).run, "Headers", ", ".join(info.headers) or "none"),
            typed("name", info.name),
            ScreenItem(partial(self._enable, not info.enabled), "Enabled", "yes" if info.enabled else "no"),
        ]
        if has_stored_key(provider):
            label = "Sign out" if signs_in else "Delete the key"
            items.append(ScreenItem(partial(delete_key, self.chat, self._id), label))
        if info.configured:
            items.append(ScreenItem(self._remove, "Remove", "With its key and its models' settings"))
        return items

    async def _test(self) -> None:
        provider, _, in_use = current_model(self.chat).partition("/")
        model = in_use if provider == self._id else None
        test = smoke_test(self.chat.agent.http, self.settings, self._id, model)
        if not (result := await self.chat.wait(f"Testing {self._id}", test)):
            return
        if error := result.error:
            remedy = _REMEDIES.get(error.reason) or result.advice
            if self._info.auth == "oauth" and error.reason in _SIGNED_OUT:
                remedy = "Sign in under Account."
            closing = Outcome("✗", f"{self._id} does not work ({error.reason}).", [remedy])
        else:
            headline, *notes = smoke_verdict(result)
            closing = done(headline, notes)
        await self.chat.view.open(Pager(f"Test of {self._id}", [_TestSteps(result), closing]))
        self.messages = [closing]

    async def _edit_models(self) -> None:
        keys: dict[str, PickerAction] = {"enter": "edit", "ctrl+s": "set default"}
        if chosen := await ModelPicker(self.chat, f"Models of {self._id}", keys, provider=self._id).pick():
            await switch_model(self.chat, chosen, as_default=True)

    async def _ask_for(self, field: str) -> None:
        title, meaning = _TEXT_FIELDS[field]
        provider = find_provider(self.settings, self._id)
        before = provider.unchecked_url if field == "base_url" else getattr(provider.table, field) or ""
        text = await self.prompter.text(
            f"{title} of {self._id}",
            [meaning],
            lambda typed: self._check({field: typed or None}),
            default=before,
            placeholder="Empty leaves it unset",
        )
        if text is not None and text != before:
            await self._save({field: text or None})

    async def _choose(self, field: str, current: str) -> None:
        title, values = _CHOICE_FIELDS[field]
        options = [Option(value, value, current=value == current) for value in values]
        value = await self.chat.view.open(Picker(f"{title} of {self._id}", options))
        if value not in (None, current):
            await self._save({field: value})

    async def _enable(self, enabled: bool) -> None:
        await asyncio.to_thread(set_enabled, self._id, enabled)

    async def _remove(self) -> None:
        check_removable(self._id)
        body = ["Its key and its models' settings go too. Sessions that used it are kept."]
        if not await self.chat.confirm(f"Remove {self._id}?", body, "Remove it", "Keep it"):
            return
        if (
            notes := await self.chat.wait(
                f"Removing {self._id}", remove_provider(self.chat.agent.http, self._id)
            )
        ) is not None:
            self.chat.note(done(f"Removed {self._id}.", notes))
            self.finished = True


class _HeadersScreen(_ProviderEditor):
    def title(self) -> str:
        return f"Headers of {self._id}"

    def intro(self) -> Body:
        return [TextBlock("They go with every request, in place of any of toh's own of that name.", MUTED)]

    def items(self) -> Sequence[ScreenItem]:
        headers = self._info.headers
        return [
            *(ScreenItem(partial(self._ask_for, name), name, value) for name, value in headers.items()),
            ScreenItem(partial(self._ask_for, ""), "+ Add a header"),
            *([ScreenItem(self._copy, "Copy as JSON")] if headers else []),
        ]

    async def _ask_for(self, name: str) -> None:
        def fields_for(typed: str) -> Json:
            removed: dict[str, str | None] = {name: None} if name else {}
            return {"headers": removed | dict([parse_header(typed)] if typed else [])}

        text = await self.prompter.text(
            f"Header of {self._id}",
            ["Write it as `X-Team: tools`. Give a secret as ${VARIABLE}."],
            lambda typed: self._check(fields_for(typed)),
            default=f"{name}: {self._info.headers[name]}" if name else "",
            placeholder="Empty removes it" if name else "Name: value",
        )
        if text or (name and text is not None):
            await self._save(fields_for(text))

    async def _copy(self) -> None:
        self.chat.view.copy(msgspec.json.encode(self._info.headers).decode())


class _TestSteps(Block, frozen=True):
    result: SmokeResult

    @property
    def content(self) -> str:
        return "\n".join(f"{step.name} {step.detail}" for step in self.result.steps)

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        for step in self.result.steps:
            mark, style = MARKS[step.status]
            took = Segment(f"{milliseconds(step.seconds):>6}  ", MUTED)
            margin = [Segment(f"{mark} ", style), Segment(f"{step.name:8}"), took]
            yield from wrap([literal(step.detail)], width, margin)


def _key_text(info: ProviderInfo) -> str:
    if not (source := info.key_source):
        return "missing" if info.needs_key else "none, and none is needed"
    if source.startswith("$"):
        return f"from {source}"
    return "stored in a file" if source == "file" else f"stored in the {source}"
