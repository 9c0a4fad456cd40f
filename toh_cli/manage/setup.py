"""The set-up flow: adding a provider, giving it a key, signing in and selecting a model.

The commands and the chat both run it, each with its own `Prompter`. A function returns None when the user
backs out, and most return the id of the provider that is then ready for use.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from toh_cli.config.credentials import checked_key
from toh_cli.config.settings import Settings
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Json
from toh_cli.core.secrets import Secret
from toh_cli.core.text import plural
from toh_cli.manage import endpoints, login
from toh_cli.manage.models import Note, describe_provider, use_model
from toh_cli.manage.providers import (
    ProviderDraft,
    add_provider,
    check_new_id,
    draft_provider,
    set_enabled,
    suggested_name,
)
from toh_cli.net.client import HttpClient
from toh_cli.providers.model_registry import typo_notes
from toh_cli.providers.oauth import AuthPrompt
from toh_cli.providers.provider import CUSTOM, Provider, find_provider
from toh_cli.providers.resolve import choose_model

T = TypeVar("T")


class Answer(NamedTuple, Generic[T]):
    value: T
    label: str
    key: str = ""  # Its shortcut in a menu.
    detail: str = ""


class Prompter(Protocol):
    """How a front end asks the user. `error` is what went wrong with the previous answer."""

    client: HttpClient

    @property
    def settings(self) -> Settings: ...

    async def text(
        self,
        title: str,
        help: Sequence[str],
        check: Callable[[str], object],
        *,
        default: str = "",
        placeholder: str = "",
        secret: bool = False,
        error: TohError | None = None,
    ) -> str | None:
        """Ask until `check` raises no TohError."""

    async def choose(
        self, title: str, answers: Sequence[Answer[T]], error: TohError | None = None
    ) -> T | None: ...

    async def wait(self, label: str, work: Awaitable[T]) -> T | None: ...

    async def wait_for_sign_in(
        self, provider: Provider, prompt: AuthPrompt, opened: bool, task: asyncio.Future[Any]
    ) -> None:
        """Show the link until `task` ends or the user cancels. `opened` says if a browser has opened it."""

    def notify(self, headline: Note, *notes: Note) -> None: ...


async def connect(prompter: Prompter, id: str) -> str | None:
    """Ask for whatever a preset or a saved provider lacks."""
    provider, info = find_provider(prompter.settings, id), describe_provider(prompter.settings, id)
    if not info.configured and (provider.preset.server or not info.base_url):
        return await add_at_url(prompter, provider.unchecked_url, info.vendor)
    if not (info.configured or info.has_secret or info.needs_key):
        return await add(prompter, draft_provider(id, {}))
    action: str | None = "replace" if info.needs_key else "use"
    if info.has_secret and provider.is_preset:
        answers = [
            Answer("use", "Use it as it is", "u"),
            Answer("replace", "Sign in again" if info.has_oauth else "Replace the key", "r"),
            Answer("add", "Add another account", "a"),
        ]
        action = await prompter.choose(f"{info.name} is set up already", answers)
    if action is None:
        return None
    if action == "add":
        return await name_and_add(prompter, {"vendor": info.vendor})
    ready = await authenticate(prompter, id) if action == "replace" else id
    if ready:
        await asyncio.to_thread(set_enabled, ready, True)
    return ready


async def add_at_url(prompter: Prompter, url: str = "", vendor: str = "") -> str | None:
    """Backing out of a later question returns to the URL, which is the likeliest thing to be wrong."""
    fields: Json = {"vendor": vendor} if vendor else {}
    while url := await ask_url(prompter, fields, url) or "":
        if id := await name_and_add(prompter, {"base_url": url} | fields):
            return id
    return None


async def ask_url(prompter: Prompter, fields: Json, default: str = "") -> str | None:
    def check(url: str) -> None:
        endpoints.base_of(url, "the provider")
        with_url = fields | {"base_url": url}
        draft_provider(suggested_name(with_url), with_url)

    help = ["The base URL, or that of its /chat/completions, /responses or /messages."]
    example = "https://llm.example.com/v1"
    return await prompter.text("URL of the provider", help, check, default=default, placeholder=example)


async def choose_local_server(prompter: Prompter) -> Json | None:
    """The settings for one of the servers that run on this machine."""
    search = endpoints.find_local_servers(prompter.client, endpoints.LOCAL_URLS)
    if (servers := await prompter.wait("Looking at the usual ports of this machine", search)) is None:
        return None
    if not servers:
        raise TohError("TRANSPORT", "No server answered at the usual ports.", "Start it, or paste its URL.")
    answers = [
        Answer(
            server.fields, server.base_url, detail=f"{server.vendor}, {plural(len(server.models), 'model')}"
        )
        for server in servers
    ]
    return await prompter.choose("Servers on this machine", answers)


async def add_local_server(prompter: Prompter) -> str | None:
    fields = await choose_local_server(prompter)
    return await add(prompter, draft_provider(suggested_name(fields), fields)) if fields else None


async def name_and_add(prompter: Prompter, fields: Json, key: Secret | None = None) -> str | None:
    help, check = ["Its models are then called NAME/MODEL."], partial(check_new_id, prompter.settings)
    id = await prompter.text("A name for it", help, check, default=suggested_name(fields))
    return await add(prompter, draft_provider(id, fields), key) if id else None


async def add(prompter: Prompter, draft: ProviderDraft, key: Secret | None = None) -> str | None:
    """Save a new provider, once it has the key or the sign-in that it needs."""

    async def save(key: Secret | None, verify: bool) -> list[Note]:
        final = draft.with_fields(auth="none") if key is None and draft.lacks_key else draft
        return await add_provider(prompter.client, final, key, verify=verify)

    provider = draft.provider
    if key is None and draft.lacks_key:
        optional = provider.vendor == CUSTOM and "auth" not in draft.fields
        added = await _save_with_key(prompter, provider, save, "if it needs none" if optional else "")
    elif key is None and provider.auth == "aws_sdk_default":
        added = await _save_with_key(prompter, provider, save, "to use your AWS credentials")
    else:
        try:
            added = await _save_verified(prompter, provider, partial(save, key))
        except TohError as error:
            if error.reason != "AUTH":
                raise
            error.hint = "Check the key, and paste it again." if key else "This server wants a key."
            added = await _save_with_key(prompter, provider, save, error=error)
    if added is None:
        return None
    prompter.notify(*added)
    return await sign_in(prompter, provider.id) if provider.auth == "oauth" else provider.id


async def authenticate(prompter: Prompter, id: str) -> str | None:
    """Connect by key or by sign-in. The id returned can differ: signing in to openai sets up chatgpt."""
    provider = find_provider(prompter.settings, id)
    by_account: bool | None = provider.auth == "oauth"
    if not by_account and (title := login.sign_in_title(provider)):
        answers = [Answer(False, "Paste an API key", "k"), Answer(True, title, "s")]
        by_account = await prompter.choose(f"Connect {provider.name}", answers)
    if by_account is None:
        return None
    return await (sign_in(prompter, id) if by_account else set_key(prompter, id))


async def set_key(prompter: Prompter, id: str, *, verify: bool = True) -> str | None:
    provider = login.provider_for_login(prompter.settings, id)

    async def save(key: Secret | None, verify_now: bool) -> list[Note]:
        assert key is not None
        return await login.log_in(prompter.client, provider, key, verify=verify and verify_now)

    if (notes := await _save_with_key(prompter, provider, save)) is None:
        return None
    prompter.notify(f"{provider.name} has its key.", *notes)
    return id


async def sign_in(prompter: Prompter, id: str, *, can_ask: bool = True) -> str | None:
    settings = prompter.settings
    provider = login.provider_for_sign_in(settings, id)
    if can_ask and login.lacks_client_id(provider):
        with_client_id = partial(login.provider_for_sign_in, settings, id)
        client_id = await prompter.text("Client id of your OAuth app", [login.CLIENT_ID_HELP], with_client_id)
        if client_id is None:
            return None
        provider = with_client_id(client_id)

    prompt: asyncio.Future[AuthPrompt] = asyncio.get_running_loop().create_future()
    task = asyncio.ensure_future(login.sign_in(prompter.client, provider, prompt.set_result))
    try:
        either: list[asyncio.Future[Any]] = [prompt, task]
        started = asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if await prompter.wait("Starting the sign-in", started) and not task.done():
            opened = login.open_in_browser(prompt.result().url, settings)
            await prompter.wait_for_sign_in(provider, prompt.result(), opened, task)
        if not task.done():
            return None
        prompter.notify(*task.result())
    finally:
        task.cancel()
    return provider.id


async def ask_missing_keys(prompter: Prompter, providers: Iterable[Provider]) -> dict[str, Secret] | None:
    """The keys that the user gives, by provider id. Each can be skipped."""
    keys = {}
    for provider in providers:
        if (typed := await _ask_key(prompter, provider, "to give it later")) is None:
            return None
        if key := _parse_key(typed):
            keys[provider.id] = key
    return keys


def lacks_default(settings: Settings) -> bool:
    """Whether no default model is saved, or its provider is gone or disabled."""
    try:
        choose_model(settings, None, None)
    except TohError:
        return True
    return settings.model is None


async def select_model(prompter: Prompter, reference: str, *, as_default: bool) -> None:
    """Save the model as the default if that is wanted, and tell the user about it."""
    if as_default and prompter.settings.model != reference:
        notes = await asyncio.to_thread(use_model, reference)
        prompter.notify(f"Using {reference}, which is now the default.", *notes)
    else:
        id, _, model = reference.partition("/")
        prompter.notify(f"Using {reference}.", *typo_notes(find_provider(prompter.settings, id), model))


async def _save_with_key(
    prompter: Prompter,
    provider: Provider,
    save: Callable[[Secret | None, bool], Awaitable[T]],
    if_empty: str = "",
    error: TohError | None = None,
) -> T | None:
    """Ask for a key until the provider accepts one."""
    while (typed := await _ask_key(prompter, provider, if_empty, error)) is not None:
        error = None
        try:
            saved = await _save_verified(prompter, provider, partial(save, _parse_key(typed)))
            if saved is not None:
                return saved
        except TohError as refusal:
            if refusal.reason != "AUTH":
                raise
            advice = "Check the key, and paste it again." if typed else "It wants a key."
            error, refusal.hint = refusal, f"Nothing was saved. {advice}"
    return None


async def _save_verified(
    prompter: Prompter, provider: Provider, save: Callable[[bool], Awaitable[T]]
) -> T | None:
    """`save` is told whether to try the provider first, which the user may skip when it is unreachable."""
    verify: bool | None = True
    while verify is not None:
        try:
            return await prompter.wait(f"Trying {provider.base_url}" if verify else "Saving", save(verify))
        except TohError as error:
            if not error.kind.retried:
                raise
            error.hint = "Nothing was saved."
            answers = [Answer(True, "Try again", "r"), Answer(False, "Save it unchecked", "s")]
            verify = await prompter.choose(f"{provider.name} could not be checked", answers, error)
    return None


async def _ask_key(
    prompter: Prompter, provider: Provider, if_empty: str, error: TohError | None = None
) -> str | None:
    """`if_empty` says what an empty answer means, where one is allowed."""
    variables = provider.key.variables
    alternative = f"\nIt can also be set as {variables[0]}." if variables else ""
    help = [provider.preset.why_no_sign_in, f"The key is sent only to {provider.base_url}.{alternative}"]
    return await prompter.text(
        f"API key for {provider.name}",
        list(filter(None, help)),
        lambda typed: _parse_key(typed) if if_empty else checked_key(typed, "The key"),
        placeholder="Paste the key" + (f", or press Enter {if_empty}" if if_empty else "; it stays hidden"),
        secret=True,
        error=error,
    )


def _parse_key(typed: str) -> Secret | None:
    return checked_key(typed, "The key") if typed else None
