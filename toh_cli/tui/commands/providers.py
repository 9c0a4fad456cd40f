"""`/providers` and `/logout`: the user's providers, each with its key, models and settings."""

import asyncio
from collections.abc import Callable, Iterable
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
from toh_cli.tui.commands.setup import connect_page, import_providers, provider_item
from toh_cli.tui.dialogs import Pager
from toh_cli.tui.drawing import TextBlock
from toh_cli.tui.pickers import Option, Picker, named_options
from toh_cli.tui.setup_screen import ChatPrompter, Item, Outcome, Page, done, run_page, warning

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
    await (_ProviderEditor(chat, id).run() if id else run_page(chat, partial(_list_page, chat)))
    if lack := preflight_error(chat.agent):
        chat.note(warning(lack.message, "/model chooses a model that works."))


def _list_page(chat: Chat) -> Page:
    async def add() -> None:
        if id := await run_page(chat, partial(connect_page, chat, "Add a provider")):
            await _ProviderEditor(chat, str(id)).run()

    known = list_providers(chat.agent.settings)
    items = [
        *(provider_item(info, _ProviderEditor(chat, info.id).run) for info in known),
        Item(add, "+ Add a provider", "A vendor, a URL or a local server"),
        Item(partial(import_providers, chat), "+ Import", "From another program, or a file"),
    ]
    intro = TextBlock("No provider is set up yet. Add one, or import those of another program.", MUTED)
    return Page("Providers", items, None if known else intro, "open", "close")


async def logout(chat: Chat, typed: str) -> None:
    settings = chat.agent.settings
    options = [
        Option(each.id, each.id, each.name) for each in configured_providers(settings) if has_stored_key(each)
    ]
    if not (id := typed or await chat.view.open(Picker("Log out of", options, empty="No key is stored."))):
        return
    if (provider := find_provider(settings, id)).auth == "oauth":
        is_sure = await chat.confirm(f"Sign out of {provider.name}?", (), "Sign out", "Stay signed in")
    else:
        is_sure = await chat.confirm(f"Delete the stored key of {provider.name}?", (), "Delete it", "Keep it")
    if is_sure and (notes := await chat.wait("Logging out", log_out(chat.agent.http, settings, id))):
        chat.note(done(*notes))


class _ProviderEditor:
    def __init__(self, chat: Chat, id: str) -> None:
        self._chat, self._id, self._prompter = chat, id, ChatPrompter(chat)

    async def run(self) -> None:
        await run_page(self._chat, self._page)

    def _page(self) -> Page:
        settings, id = self._chat.agent.settings, self._id
        info, provider = describe_provider(settings, id), find_provider(settings, id)
        models = plural(len(list_models(settings, provider=id, everything=True)), "model")

        def typed(field: str, value: str) -> Item:
            saved = provider.unchecked_url if field == "base_url" else getattr(provider.table, field) or ""
            return Item(partial(self._ask_for, field, saved), _TEXT_FIELDS[field][0], value)

        def chosen(field: str, value: str) -> Item:
            return Item(partial(self._choose, field, value), _CHOICE_FIELDS[field][0], value)

        signs_in, access = info.auth == "oauth", []
        if provider.takes_key and not signs_in:
            access.append(Item(partial(setup.set_key, self._prompter, id), "Key", _key_text(info)))
        if title := sign_in_title(provider):
            access.append(Item(partial(setup.sign_in, self._prompter, id), "Account", info.account or title))
        test = [Item(partial(self._test, signs_in), "Test", "One tiny request")]
        toggle = partial(asyncio.to_thread, set_enabled, id, not info.enabled)
        items = [
            *(access + test if info.needs_key else test + access),
            Item(self._edit_models, "Models", f"{models}, and their settings"),
            typed("base_url", info.base_url or "missing or invalid"),
            chosen("api", info.api),
            chosen("auth", info.auth),
            *([] if signs_in else [typed("key_env", ", ".join(info.key_variables) or "none")]),
            Item(
                partial(run_page, self._chat, self._headers_page),
                "Headers",
                ", ".join(info.headers) or "none",
            ),
            typed("name", info.name),
            Item(toggle, "Enabled", "yes" if info.enabled else "no"),
        ]
        if has_stored_key(provider):
            items.append(Item(partial(logout, self._chat, id), "Sign out" if signs_in else "Delete the key"))
        if info.configured:
            items.append(Item(self._remove, "Remove", "With its key and its models' settings"))
        lack = "is disabled" if not info.enabled else "is signed out" if signs_in else "has no key"
        intro = (
            warning(f"It {lack}, so its models cannot be used.")
            if info.needs_key or not info.enabled
            else None
        )
        title = info.name if info.name.casefold() == id.casefold() else f"{info.name} ({id})"
        return Page(title, items, intro, ends_at=lambda is_removed: is_removed is True)

    def _headers_page(self) -> Page:
        headers = describe_provider(self._chat.agent.settings, self._id).headers

        async def copy() -> None:
            self._chat.view.copy(msgspec.json.encode(headers).decode())

        items = [
            *(Item(partial(self._ask_header, name, value), name, value) for name, value in headers.items()),
            Item(partial(self._ask_header, "", ""), "+ Add a header"),
            *([Item(copy, "Copy as JSON")] if headers else []),
        ]
        intro = TextBlock("They go with every request, in place of any of toh's own of that name.", MUTED)
        return Page(f"Headers of {self._id}", items, intro)

    async def _test(self, signs_in: bool) -> Outcome | None:
        agent, (provider, _, model) = self._chat.agent, current_model(self._chat).partition("/")
        test = smoke_test(agent.http, agent.settings, self._id, model if provider == self._id else None)
        if not (result := await self._chat.wait(f"Testing {self._id}", test)):
            return None
        if error := result.error:
            is_signed_out = signs_in and error.reason in _SIGNED_OUT
            remedy = "Sign in under Account." if is_signed_out else _REMEDIES.get(error.reason, result.advice)
            verdict = Outcome("failed", f"{self._id} does not work ({error.reason}).", [remedy])
        else:
            verdict = done(*smoke_verdict(result))
        await self._chat.view.open(Pager(f"Test of {self._id}", [_TestSteps(result), verdict]))
        return verdict

    async def _edit_models(self) -> None:
        keys: dict[str, PickerAction] = {"enter": "edit", "ctrl+s": "set default"}
        if chosen := await ModelPicker(self._chat, f"Models of {self._id}", keys, self._id).pick():
            await switch_model(self._chat, chosen, as_default=True)

    async def _ask_for(self, field: str, saved: str) -> Outcome | None:
        title, meaning = _TEXT_FIELDS[field]
        return await self._edit(
            title, meaning, saved, "Empty leaves it unset", lambda typed: {field: typed or None}
        )

    async def _ask_header(self, name: str, value: str) -> Outcome | None:
        def fields_for(typed: str) -> Json:
            removed: dict[str, str | None] = {name: None} if name else {}
            return {"headers": removed | dict([parse_header(typed)] if typed else [])}

        meaning = "Write it as `X-Team: tools`. Give a secret as ${VARIABLE}."
        saved, placeholder = (f"{name}: {value}", "Empty removes it") if name else ("", "Name: value")
        return await self._edit("Header", meaning, saved, placeholder, fields_for)

    async def _edit(
        self, title: str, meaning: str, saved: str, placeholder: str, fields_for: Callable[[str], Json]
    ) -> Outcome | None:
        text = await self._prompter.text(
            f"{title} of {self._id}",
            [meaning],
            lambda typed: checked_draft(self._chat.agent.settings, self._id, fields_for(typed)),
            default=saved,
            placeholder=placeholder,
        )
        return None if text is None or text == saved else await self._save(fields_for(text))

    async def _choose(self, field: str, saved: str) -> Outcome | None:
        title, values = _CHOICE_FIELDS[field]
        picker = Picker(f"{title} of {self._id}", named_options(dict.fromkeys(values, ""), saved))
        value = await self._chat.view.open(picker)
        return None if value in (None, saved) else await self._save({field: value})

    async def _save(self, fields: Json) -> Outcome | None:
        notes = await edit_provider(self._id, fields)
        return warning(f"Changed {self._id}.", *notes) if notes else None

    async def _remove(self) -> bool:
        chat, id = self._chat, self._id
        check_removable(id)
        body = ["Its key and its models' settings go too. Sessions that used it are kept."]
        if not await chat.confirm(f"Remove {id}?", body, "Remove it", "Keep it"):
            return False
        if (notes := await chat.wait(f"Removing {id}", remove_provider(chat.agent.http, id))) is not None:
            chat.note(done(f"Removed {id}.", *notes))
        return notes is not None


class _TestSteps(Block, frozen=True):
    result: SmokeResult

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
