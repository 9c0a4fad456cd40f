"""Logging in and out: storing a key that the provider accepts, or signing in to an account as toh itself."""

import asyncio
import os
import shlex
import subprocess
import sys
import threading
from contextlib import suppress

from msgspec.structs import replace

from toh_cli.config.credentials import stored_keys
from toh_cli.config.editing import changed_table, editing_settings, merge
from toh_cli.config.settings import Settings
from toh_cli.core.errors import REASONS, Command, Hint, TohError, login_command, suggest
from toh_cli.core.messages import Json
from toh_cli.core.secrets import Redactor, Secret
from toh_cli.core.text import sentence
from toh_cli.manage.endpoints import remember_models, served_models, verify_key
from toh_cli.manage.models import Note, adopt_default
from toh_cli.manage.providers import check_takes_key, override_notes, remove_credential, save_key
from toh_cli.net.client import HttpClient
from toh_cli.providers import accounts
from toh_cli.providers.auth import add_known_keys, variable_in_use
from toh_cli.providers.model_registry import forget_discovered_models
from toh_cli.providers.oauth import Show
from toh_cli.providers.provider import Provider, find_provider

CLIENT_ID_HELP = (
    "Sign-in to GitHub Copilot is experimental: GitHub does not document direct use of its models, and may "
    "refuse it. It needs the client id of an OAuth app of your own, with the device flow turned on, which "
    "you can register at https://github.com/settings/developers."
)
_TITLES = {
    "openrouter": "Sign in with OpenRouter",
    "chatgpt": "Continue with ChatGPT",
    "copilot": "Sign in with GitHub (experimental)",
}


def provider_for_login(settings: Settings, provider_id: str) -> Provider:
    """Refuses a provider that cannot use a key, so call it before asking for one."""
    provider = find_provider(settings, provider_id)
    provider.check_base_url()
    check_takes_key(provider)
    return provider


async def log_in(client: HttpClient, provider: Provider, key: Secret, *, verify: bool = True) -> list[Note]:
    """Returns what the user should be told. `credentials.checked_key` makes `key` from typed text."""
    doubts = await verify_key(client, provider, key) if verify else []
    return [*doubts, *await save_key(provider, key), *await adopt_default(provider)]


async def log_out(client: HttpClient, settings: Settings, provider: str) -> list[Note]:
    """Removes a key or ends a sign-in. Returns what the user should be told."""
    stored, names, variable = stored_keys(), [provider], None
    try:
        source = find_provider(settings, provider).key
    except TohError:
        if provider not in stored:  # A key can outlive a table that was deleted by hand.
            raise
    else:
        names, variable = sorted({source.stored_as, provider}), variable_in_use(source)
    if provider == "openai" and provider not in stored:  # `login openai --account` signs in chatgpt.
        names = ["chatgpt"]
    notes: list[Note] = []
    for name in filter(stored.__contains__, names):
        gone = f"Signed out of {name}." if stored[name].grant else f"Removed the key of {provider}."
        notes += [gone, *await remove_credential(client, name)]
    notes = notes or [f"No key was stored for {provider}."]
    return notes + ([f"{variable} is still set, so {provider} still has a key."] if variable else [])


def open_in_browser(url: str, settings: Settings) -> bool:
    """Whether a browser was started. It may still fail, so show the URL too.

    The `webbrowser` module would wait for a command in BROWSER to end, let it write over toh's own output
    or take the terminal, and hand it every key in the environment.
    """
    environment = add_known_keys(Redactor(), settings).environment()
    for command in _browser_commands():
        with suppress(OSError, ValueError):
            words = [command] if os.path.isfile(command) else shlex.split(command)
            arguments = [word.replace("%s", url) for word in words] if "%s" in command else [*words, url]
            quiet = subprocess.DEVNULL
            browser = subprocess.Popen(
                arguments, stdin=quiet, stdout=quiet, stderr=quiet, env=environment, start_new_session=True
            )
            threading.Thread(target=browser.wait, daemon=True).start()
            return True
    return False


def _browser_commands() -> list[str]:
    if chosen := os.environ.get("BROWSER", "").strip():
        return [command for command in chosen.split(os.pathsep) if command.strip()]
    if sys.platform == "darwin" and "SSH_CONNECTION" not in os.environ:
        return ["open"]
    has_screen = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return (["wslview"] if "WSL_DISTRO_NAME" in os.environ else []) + (["xdg-open"] if has_screen else [])


def sign_in_title(provider: Provider) -> str | None:
    """The label of the provider's sign-in button. None if it has no sign-in."""
    return _TITLES.get("chatgpt" if _signs_in_as_chatgpt(provider) else provider.preset.sign_in or "")


def provider_for_sign_in(settings: Settings, provider_id: str, client_id: str = "") -> Provider:
    """The provider as it will be once signed in. Nothing is saved yet."""
    provider = find_provider(settings, provider_id)
    if _signs_in_as_chatgpt(provider):
        provider = find_provider(settings, "chatgpt")
    if provider.preset.sign_in is None:
        reason = (
            provider.preset.why_no_sign_in
            or f"{provider.id} has no sign-in; chatgpt, openrouter and github-copilot do."
        )
        raise TohError("USAGE", reason, Hint("", "Store an API key with {}.", login_command(provider.id)))
    changes: Json = {}
    if provider.preset.sign_in == "copilot":
        changes["auth"] = "oauth"
        if client_id.strip():
            changes["oauth_client_id"] = client_id.strip()
    provider = replace(provider, table=changed_table(provider.table, changes))
    provider.check_base_url()
    provider.check_oauth_url()
    if provider.preset.sign_in == "chatgpt" and provider.auth != "oauth":
        hint = suggest("Change it with {}.", f"toh providers edit {provider.id} --auth oauth")
        raise TohError(
            "USAGE", f"{provider.id} would not use a sign-in, because its auth is {provider.auth}.", hint
        )
    return provider


def lacks_client_id(provider: Provider) -> bool:
    return provider.preset.sign_in == "copilot" and not provider.table.oauth_client_id


async def sign_in(client: HttpClient, provider: Provider, show: Show) -> list[Note]:
    """Returns what the user should be told. A sign-in that fails or is cancelled changes nothing."""
    if lacks_client_id(provider):
        hint = suggest("Give it with {}.", f"toh providers edit {provider.id} --oauth-client-id ID")
        raise TohError("USAGE", CLIENT_ID_HELP, hint)
    try:
        where = await accounts.sign_in(client, provider, show)
    except TohError as error:
        if error.hint == REASONS["SIGN_IN_FAILED"][1]:
            error.hint = Hint(
                "Nothing was changed.", "Start again with {}.", login_command(provider.id, account=True)
            )
        raise
    await asyncio.to_thread(_save_table, provider)
    label = stored_keys()[provider.key.stored_as].label
    notes: list[Note] = [f"{provider.id} is signed in as {label}.", f"Its credential is stored {where}."]
    notes += override_notes(provider)
    if provider.auth == "oauth":
        notes += await _cache_models(client, provider)
    return notes + await adopt_default(provider)


def _signs_in_as_chatgpt(provider: Provider) -> bool:
    """A ChatGPT plan has a provider of its own, so that it and an API key can be used side by side."""
    return provider.is_preset and provider.vendor == "openai"


def _save_table(provider: Provider) -> None:
    """Copilot's preset expects a key, so a sign-in has to be recorded in the settings."""
    if provider.preset.sign_in == "copilot":
        fields = {"auth": "oauth", "oauth_client_id": provider.table.oauth_client_id}
        with editing_settings() as document:
            merge(document, {"providers": {provider.id: fields}})


async def _cache_models(client: HttpClient, provider: Provider) -> list[Note]:
    forget_discovered_models(provider.id)  # The cached list may be another account's.
    try:
        await remember_models(provider, await served_models(client, provider))
    except TohError as error:
        advice = f"Its models could not be listed. {sentence(error.message)}"
        return [Hint(advice, "Try again with {}.", Command(f"toh refresh-catalog --provider {provider.id}"))]
    return []
