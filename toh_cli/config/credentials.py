"""Stored keys and sign-ins. `credentials.json` lists them all, so the keyring is opened only when needed."""

import asyncio
import os
import re
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from toh_cli.core import paths
from toh_cli.core.errors import Hint, TohError, login_command
from toh_cli.core.secrets import Secret, bare_key
from toh_cli.core.storage import PRIVATE, Versioned, locked, read_document, write_atomically

_VERSION = 1

KEYRING_TIME_LIMIT = 8.0  # Long enough to click through an unlock dialog.
_SERVICE = "toh"

T = TypeVar("T")
_unanswered: list[Future[Any]] = []  # Keyring calls that timed out, and may still be blocked.


class SecretLocation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A secret that is kept in the credentials file, or the name under which the keyring has it."""

    secret: Secret | None = None  # Only where there is no keyring.
    account: str = ""  # The keyring entry's name. It is new for each secret, so a cached copy is never stale.


class OAuthCredential(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to refresh and revoke an access token. The URLs are stored, so tokens go only to their issuer."""

    issuer: str
    client_id: str
    token_url: str
    revoke_url: str = ""
    resource: str = ""
    renew_at: float | None = None  # A Unix time; None for a token that does not expire.
    refresh: SecretLocation | None = None


class StoredKey(SecretLocation, frozen=True, kw_only=True, tag="key"):
    """An API key or, with `grant`, an access token."""

    origin: str  # The scheme, host and port that it was given for.
    label: str = ""  # Whose account it is, if it came from a sign-in.
    grant: OAuthCredential | None = None

    @property
    def secrets_in_file(self) -> list[str]:
        places = (self, self.grant and self.grant.refresh)
        return [token for place in places if place and place.secret for token in tokens_in(place.secret)]

    @property
    def keyring_accounts(self) -> list[str]:
        places = (self, self.grant and self.grant.refresh)
        return [place.account for place in places if place and place.account]


class _Store(Versioned):
    entries: dict[str, StoredKey]


_from_keyring: dict[str, Secret] = {}


def tokens_in(secret: Secret) -> list[str]:
    """The tokens inside the JSON record of an MCP sign-in. For any other secret, the secret itself."""
    quoted = re.findall(r'"(?:\w+_token|client_secret)":("(?:[^"\\]|\\.)+")', secret.reveal())
    return [msgspec.json.decode(each) for each in quoted] or [secret.reveal()]


def credentials_file() -> Path:
    return paths.data_dir() / "credentials.json"


def sign_in_file(name: str, suffix: str) -> Path:
    """A file about a provider's sign-in, which holds no secret."""
    return paths.data_dir() / "sign-in" / f"{quote(name, safe='')}.{suffix}"


@cache
def persistent_id(file: Path) -> str:
    """A random UUID, kept in `file`. Each vendor gets its own, so that vendors cannot correlate them."""
    with suppress(OSError, ValueError):
        return str(uuid.UUID(file.read_bytes().decode().strip()))
    id = str(uuid.uuid4())
    with suppress(OSError):  # A read-only home must not stop a request, and an fsync would delay it.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{id}\n")
    return id


def checked_key(text: str, where: str) -> Secret:
    """`text` as a key that a header can carry. `where` names its source, for the error."""
    key = Secret(bare_key(text))
    if not key.reveal():
        raise TohError("INVALID_CREDENTIAL", f"{where} is empty.")
    if not all("!" <= character <= "~" for character in key.reveal()):
        message = f"{where} has a space, a line break or a character outside ASCII."
        raise TohError("INVALID_CREDENTIAL", message)
    return key


def stored_keys() -> dict[str, StoredKey]:
    path = credentials_file()
    try:
        store = read_document(path, _Store, _VERSION)
    except ValueError as error:
        hint = Hint("Repair or delete it.", "Then run {}.", login_command())
        raise TohError("STORAGE", f"{path} is damaged.", hint) from error
    return store.entries if store else {}


async def secret_of(location: SecretLocation) -> Secret | None:
    """None when the keyring no longer has it."""
    return _from_keyring.get(location.account) or await read_secret(location)


async def read_secret(location: SecretLocation) -> Secret | None:
    """Like `secret_of`, but skips the cache, and so proves that the keyring still answers."""
    if not location.account:
        return location.secret
    try:
        text = await _keyring_read(location.account)
    except KeyringUnavailable as error:
        hint = Hint(
            "Unlock it, or set the key's variable.", "To use a file instead, run {} again.", login_command()
        )
        raise TohError("MISSING_CREDENTIAL", f"The key is in the keyring, which {error}.", hint) from error
    return None if text is None else _from_keyring.setdefault(location.account, Secret(text))


async def store_key(
    name: str,
    origin: str,
    key: Secret,
    *,
    label: str = "",
    grant: OAuthCredential | None = None,
    refresh_token: Secret | None = None,
    try_keyring: bool = True,
) -> str:
    """Store the key, and say where."""
    stored_keys()  # A damaged store is refused before anything goes into the keyring.
    secrets = [key, refresh_token] if refresh_token else [key]
    places = [SecretLocation(secret=secret) for secret in secrets]
    where = f"in the file {credentials_file()} (mode 0600, not encrypted)"
    try:
        if try_keyring:
            places, where = [await _into_keyring(name, secret) for secret in secrets], "in the system keyring"
    except KeyringUnavailable as error:
        where += f", because the keyring {error}"
    if grant and refresh_token:
        grant = replace(grant, refresh=places[1])
    entry = StoredKey(**asdict(places[0]), origin=origin, label=label, grant=grant)
    previous = await asyncio.to_thread(_replace_entry, name, entry)
    with suppress(KeyringUnavailable):
        for account in previous.keyring_accounts if previous and entry.account else ():
            await _keyring_delete(account)
    return where


async def delete_key(name: str) -> bool:
    """Returns whether a key was stored under `name`."""
    entry = stored_keys().get(name)
    if entry is None:
        return False
    try:
        for account in entry.keyring_accounts:
            await _keyring_delete(account)
    except KeyringUnavailable as error:
        hint = Hint(
            "Unlock it, or do this in a desktop session.",
            "If that keyring is gone for good, run {} to replace the key, then try again.",
            login_command(name),
        )
        raise TohError("STORAGE", f"The key is still in the keyring, which {error}.", hint) from error
    await asyncio.to_thread(_replace_entry, name, None)
    return True


async def _into_keyring(name: str, secret: Secret) -> SecretLocation:
    location = SecretLocation(account=f"{name} {os.urandom(4).hex()}")
    await _keyring_write(location.account, secret.reveal())
    return location


def _replace_entry(name: str, entry: StoredKey | None) -> StoredKey | None:
    """Store `entry`, or delete for None, and return the previous one. May block on another process."""
    path = credentials_file()
    with locked(path):
        entries = stored_keys()
        previous = entries.pop(name, None)
        store = _Store(_VERSION, entries | ({name: entry} if entry else {}))
        write_atomically(path, msgspec.json.encode(store, enc_hook=Secret.reveal), PRIVATE)
    return previous


# The system's keyring, which can be missing, broken, or silent for minutes


class KeyringUnavailable(Exception):
    """The message completes the sentence "The keyring ..."."""


async def _keyring_read(account: str) -> str | None:
    secret: str | None = await _ask_keyring(lambda keyring: keyring.get_password(_SERVICE, account))
    return secret


async def _keyring_write(account: str, secret: str) -> None:
    await _ask_keyring(lambda keyring: keyring.set_password(_SERVICE, account, secret))
    if await _keyring_read(account) != secret:  # The null backend accepts anything and keeps nothing.
        raise KeyringUnavailable("is turned off")


async def _keyring_delete(account: str) -> None:
    if await _keyring_read(account) is not None:
        await _ask_keyring(lambda keyring: keyring.delete_password(_SERVICE, account))


async def keyring_name() -> str:
    """The name of the keyring in use. Raises unless it answers a test read."""
    await _keyring_read("probe")
    backend = await _ask_keyring(lambda keyring: keyring.get_keyring())
    if type(backend).__module__ == "keyring.backends.null":
        raise KeyringUnavailable("is turned off")
    return str(backend.name)


async def _ask_keyring(action: Callable[[ModuleType], T]) -> T:
    silent = KeyringUnavailable(f"did not answer within {KEYRING_TIME_LIMIT:g} s")
    if not all(earlier.done() for earlier in _unanswered):
        raise silent
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(action(import_module("keyring")))  # The import alone can block.
        except Exception as error:  # Each backend raises its own kinds, whose text can quote the secret.
            kind = type(error).__name__
            why = "is not available" if kind == "NoKeyringError" else f"failed with {kind}"
            outcome.set_exception(KeyringUnavailable(why))

    # A daemon, because a pool's thread would keep toh from exiting.
    threading.Thread(target=work, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), KEYRING_TIME_LIMIT)
    except TimeoutError:
        _unanswered.append(outcome)
        raise silent from None
