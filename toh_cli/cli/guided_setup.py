"""The set-up flow on a terminal: its prompter, and the questions of `toh login` and `toh providers add`."""

import asyncio
import os
import re
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import typer

from toh_cli.cli.commands import current_settings, say_notes, with_client
from toh_cli.cli.output import say
from toh_cli.config.credentials import checked_key, stored_keys
from toh_cli.config.project import settings_for
from toh_cli.config.settings import Settings
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Json
from toh_cli.core.secrets import Secret
from toh_cli.core.text import printable, sentence
from toh_cli.manage import login, setup
from toh_cli.manage.endpoints import base_of, smoke_test
from toh_cli.manage.models import Note, list_models
from toh_cli.manage.providers import draft_provider, resolve_vendor, suggested_name
from toh_cli.net.client import HttpClient
from toh_cli.providers.oauth import AuthPrompt
from toh_cli.providers.provider import Provider, find_provider

T = TypeVar("T")

_MAX_SHOWN_MODELS = 15
_MAX_KEY_BYTES = 16 * 1024


class TerminalPrompter:
    """Asks on stderr, a line at a time. The only way to back out is Ctrl+C."""

    def __init__(self, client: HttpClient) -> None:
        self.client = client

    @property
    def settings(self) -> Settings:
        return settings_for(Path.cwd())[0]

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
    ) -> str:
        say_notes(*([_explanation(error)] if error else help))
        while True:
            with _interruptible():
                answer = ask(f"{title} ({placeholder})" if placeholder else title, default, secret=secret)
            try:
                check(answer)
                return answer
            except TohError as invalid:
                say(_explanation(invalid))

    async def choose(
        self, title: str, answers: Sequence[setup.Answer[T]], error: TohError | None = None
    ) -> T:
        by_number = {str(number): answer for number, answer in enumerate(answers, 1)}

        def check(number: str) -> None:
            if number not in by_number:
                raise TohError("USAGE", "That is not one of the numbers.", "Try again.")

        say_notes(f"{title}:", *([_explanation(error)] if error else []))
        say_notes(
            *(f"{number:>3}  {each.label}  {each.detail}".rstrip() for number, each in by_number.items())
        )
        chosen = await self.text("Which one", (), check, default="1") if len(answers) > 1 else "1"
        return by_number[chosen].value

    async def wait(self, label: str, work: Awaitable[T]) -> T:
        return await work

    async def wait_for_sign_in(
        self, provider: Provider, prompt: AuthPrompt, opened: bool, task: asyncio.Future[Any]
    ) -> None:
        say(f"{login.sign_in_title(provider)}, to use {provider.base_url}.")
        show_sign_in(prompt, opened)
        await task

    def notify(self, headline: Note, *notes: Note) -> None:
        say_notes(headline, *notes)


def show_sign_in(prompt: AuthPrompt, opened: bool) -> None:
    """`opened` is whether the link was passed to a browser."""
    say("If your browser does not open, go to:" if opened else "In a browser, go to:")
    say(f"\n{prompt.url}\n")
    if prompt.code:
        say(f"Enter the code {prompt.code} there.")
    if prompt.paste:
        say("A browser on another machine ends at a page that does not load. Paste its address here.")
        _forward_lines(prompt.paste)


def with_prompter(flow: Callable[[TerminalPrompter], Awaitable[T]]) -> T:
    return with_client(lambda client: flow(TerminalPrompter(client)))


def can_ask() -> bool:
    return sys.stdin.isatty()


def ask(question: str, default: str = "", *, secret: bool = False) -> str:
    answer = typer.prompt(
        printable(question), default, hide_input=secret, show_default=bool(default), err=True
    )
    return str(answer).strip()


def key_from_stdin() -> Secret:
    if can_ask():  # Reading a terminal as a pipe would echo the key.
        while typed := ask("Key", secret=True):
            try:
                return checked_key(typed, "The key")
            except TohError as error:  # A bad paste is asked for again.
                say(_explanation(error))
        return checked_key("", "The key")
    data = sys.stdin.buffer.read(_MAX_KEY_BYTES + 1)
    if len(data) > _MAX_KEY_BYTES:
        raise TohError("INVALID_CREDENTIAL", "Standard input holds more than a key.")
    return checked_key(data.decode(errors="replace"), "The key on standard input")


def log_in(provider: str | None, *, by_account: bool, key_stdin: bool, verify: bool) -> None:
    if provider is None and not can_ask():
        example = "chatgpt --account" if by_account else "deepseek --key-stdin"
        raise TohError("USAGE", "Say which provider.", f"For example: `toh login {example}`.")
    settings = current_settings()
    id = provider or ask("Provider", "chatgpt" if by_account else "deepseek")
    if by_account or (not key_stdin and find_provider(settings, id).auth == "oauth"):
        _sign_in(login.provider_for_sign_in(settings, id))
    elif can_ask():
        with_prompter(lambda prompter: setup.set_key(prompter, id, verify=verify))
    else:
        target = login.provider_for_login(settings, id)
        if not key_stdin:
            raise TohError(
                "USAGE", "There is no terminal to type the key on.", "Pipe it in with --key-stdin."
            )
        key = key_from_stdin()
        say_notes(*with_client(lambda client: login.log_in(client, target, key, verify=verify)))


def _sign_in(provider: Provider) -> None:
    before = stored_keys().get(provider.key.stored_as)
    try:
        with_prompter(lambda prompter: setup.sign_in(prompter, provider.id, can_ask=can_ask()))
    except KeyboardInterrupt:
        if stored_keys().get(provider.key.stored_as) == before:
            raise
        message = f"{provider.id} is signed in, but its models are not known yet."
        hint = f"List them with `toh refresh-catalog --provider {provider.id}`."
        raise TohError("ABORTED", message, hint) from None


def add_with_questions(id: str | None, fields: Json, key: Secret | None) -> None:
    """Ask for whatever the options left out. Then offer to choose a model and to test it."""
    if added := with_prompter(partial(_add, id=id, fields=fields, key=key)):
        try:
            with_prompter(partial(_choose_and_test, id=added))
        except (typer.Abort, KeyboardInterrupt):
            hint = f"Try it with `toh providers test {added}`."
            raise TohError("ABORTED", f"{added} is saved, but not tested.", hint) from None


async def _add(prompter: TerminalPrompter, id: str | None, fields: Json, key: Secret | None) -> str | None:
    if not {"vendor", "base_url"} & fields.keys() and (id is None or lacks_url(id, fields)):
        fields = await _ask_vendor_or_url(prompter) | fields
    if lacks_url(id or suggested_name(fields), fields):
        fields = fields | {"base_url": await setup.ask_url(prompter, fields)}
    if id is None:
        return await setup.name_and_add(prompter, fields, key)
    return await setup.add(prompter, draft_provider(id, fields), key)


def lacks_url(id: str, fields: Json) -> bool:
    """Whether neither `fields` nor a preset gives the URL. Raises for any other mistake in `fields`."""
    try:
        draft_provider(id, fields)
    except TohError as error:
        if error.reason != "PROVIDER_BASE_URL_INVALID" or "base_url" in fields:
            raise
        return True
    return False


async def _ask_vendor_or_url(prompter: TerminalPrompter) -> Json:
    say("Type a vendor (deepseek, openai, anthropic, openrouter, ollama...), a URL,")
    say("or `local` to look for a server on this machine.")
    while True:
        answer = await prompter.text("Provider", (), str)
        try:
            if answer.lower() == "local":
                return await setup.choose_local_server(prompter) or {}
            if re.search(r"[/:]", answer):
                base_of(answer, "the provider")
                return {"base_url": answer}
            if answer:
                return {"vendor": resolve_vendor(answer)}
        except TohError as error:
            say(_explanation(error))


async def _choose_and_test(prompter: TerminalPrompter, id: str) -> None:
    from toh_cli.cli.views import show_smoke_test

    models = [listed.model.id for listed in list_models(prompter.settings, provider=id)]
    say_notes(*(f"{number:3}  {model}" for number, model in enumerate(models[:_MAX_SHOWN_MODELS], 1)))
    if len(models) > _MAX_SHOWN_MODELS:
        say(f"     and {len(models) - _MAX_SHOWN_MODELS} more, in `toh models --provider {id}`")
    default_provider, _, default = (prompter.settings.model or "").partition("/")
    if default_provider == id:
        answer = await prompter.text("The default model, by number or id", (), str, default=default)
    else:
        answer = await prompter.text(
            "A model to make the default, by number or id (Enter for no change)", (), str
        )
    if answer.isdecimal() and 0 < int(answer) <= len(models):
        answer = models[int(answer) - 1]
    if answer:
        await setup.select_model(prompter, f"{id}/{answer}", as_default=True)
    elif not models:
        return
    with _interruptible():
        if not typer.confirm("Test it with one tiny request?", default=True, err=True):
            return
    result = await smoke_test(prompter.client, prompter.settings, id, answer or None)
    show_smoke_test(result)
    if result.error:
        say(f"The provider is saved. {result.error.hint}")
        raise typer.Exit(result.error.exit_status)


def _explanation(error: TohError) -> str:
    return f"{sentence(error.message)} {error.hint}"


@contextmanager
def _interruptible() -> Iterator[None]:
    """asyncio turns Ctrl+C into a cancellation, which a blocking read would not notice."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _forward_lines(paste: Callable[[str], None]) -> None:
    """Pass each line that the user types to `paste`, while the event loop goes on."""
    loop = asyncio.get_running_loop()

    def offer(line: str) -> None:
        try:
            paste(line)
        except TohError as error:
            say(_explanation(error))

    def read() -> None:
        # Unbuffered, since Python cannot exit while a thread holds the lock of a buffered stream.
        with suppress(OSError, RuntimeError), open(os.dup(sys.stdin.fileno()), "rb", buffering=0) as lines:
            for line in filter(bytes.strip, lines):
                loop.call_soon_threadsafe(offer, line.decode(errors="replace"))

    threading.Thread(target=read, daemon=True).start()
