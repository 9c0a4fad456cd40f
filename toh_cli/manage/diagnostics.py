"""The checks of `toh doctor`, which are safe to paste into a bug report."""

import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

from msgspec import Struct

from toh_cli.config.commands import resource_items
from toh_cli.config.credentials import KeyringUnavailable, keyring_name
from toh_cli.config.instructions import FILE_NAMES, Instructions
from toh_cli.config.inventory import Item
from toh_cli.config.project import deny_rules, settings_for, settings_items
from toh_cli.config.resources import Resources
from toh_cli.config.settings import Settings
from toh_cli.core import __version__, paths
from toh_cli.core.errors import USE_UTF8, Failure, TohError, ToolError, explain
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import plural
from toh_cli.net import host_of, proxy_for
from toh_cli.net.client import HttpClient
from toh_cli.providers.auth import (
    add_known_keys,
    configured_providers,
    key_source,
    needs_key,
    request_headers,
)
from toh_cli.providers.catalog import REFRESH, current_catalog, utc_date
from toh_cli.providers.discovery import fetch_json, value_at
from toh_cli.providers.provider import Provider
from toh_cli.providers.resolve import choose_model, resolve_route, route_of, split_model
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.sandbox import sandbox_status
from toh_cli.tools.search import list_files

_NESTED_SKILL = r"(.+)/\.(?:claude|agents)/skills/([^/]+)/SKILL\.md"


class Check(Struct, frozen=True):
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    hint: str = ""


class Diagnosis(Struct):
    ok: bool = True
    error: Failure | None = None  # The first failed check's.
    checks: list[Check] = []
    items: list[Item] = []  # The set-up: instructions, skills, hooks and the like.

    def note(self, name: str, detail: str) -> None:
        self.checks.append(Check(name, "ok", detail))

    def warn(self, name: str, detail: str, hint: str = "") -> None:
        self.checks.append(Check(name, "warning", detail, hint))

    @contextmanager
    def checking(self, name: str, *, fatal: bool = True) -> Iterator[None]:
        """Record an error as this check's outcome, and go on to the next."""
        try:
            yield
        except (TohError, OSError) as raised:
            error = explain(raised)
            self.checks.append(Check(name, "failed" if fatal else "warning", error.message, str(error.hint)))
            if fatal:
                self.ok, self.error = False, self.error or error.failure


async def diagnose(client: HttpClient, root: Path) -> Diagnosis:
    """The only requests made are to refresh a sign-in that is due, and to ask for an account's balance."""
    diagnosis, settings, providers = Diagnosis(), Settings(), []
    diagnosis.note("toh", f"{__version__}, on Python {platform.python_version()} and {platform.platform()}")
    with diagnosis.checking("settings"):
        settings, notices = settings_for(root)
        path = paths.settings_file()
        diagnosis.note("settings", str(path) if path.exists() else f"none yet; they go in {path}")
        for notice in notices:
            diagnosis.warn("project", notice.message)
    add_known_keys(client.redactor, settings)
    default = None
    with diagnosis.checking("model", fatal=settings.model is not None):
        choice = choose_model(settings, None, None)
        default = choice.provider
        diagnosis.note("model", choice.notice or f"{choice.provider}/{choice.model}")
    for reference in filter(None, settings.fallback_models):  # Else a mistake first shows in an outage.
        with diagnosis.checking("fallback", fatal=False):
            await request_headers(client, resolve_route(settings, *split_model(reference)))
            diagnosis.note("fallback", reference)
    with diagnosis.checking("keys"):
        providers = [provider for provider in configured_providers(settings) if provider.table.enabled]
    for provider in providers:
        with diagnosis.checking(provider.id, fatal=provider.id == default):
            await request_headers(client, route_of(provider, ""))
            diagnosis.note(provider.id, f"{provider.base_url}, {_credential_of(provider)}")
    await _check_machine(diagnosis, root)
    with diagnosis.checking("set-up", fatal=False):
        diagnosis.items = await _take_inventory(root, settings, client.redactor)
    first_of_each_account = {provider.key.stored_as: provider for provider in reversed(providers)}
    for provider in first_of_each_account.values():
        if provider.preset.balance_path and not needs_key(provider):
            with diagnosis.checking("balance", fatal=provider.id == default):
                await _check_balance(diagnosis, client, provider)
    return diagnosis


async def _take_inventory(root: Path, settings: Settings, redactor: Redactor) -> list[Item]:
    """Unlike an agent, this also searches the subfolders for instructions."""
    is_private = Permissions(root, "ask", (), redactor, read_deny_rules=partial(deny_rules, root)).is_private
    instructions = Instructions(root, settings.other_agents, is_private)
    names, nested_skills = list[str](), []
    with suppress(ToolError):
        names = await list_files(root) if paths.repository_root(root) else []
    for name in names:
        if name.endswith(FILE_NAMES) or ".claude/rules/" in name:
            instructions.along(root / name)
        elif settings.other_agents and (skill := re.fullmatch(_NESTED_SKILL, name)):
            reason = f"start toh in {skill[1]} to use it"
            nested_skills.append(Item("skill", skill[2], root / name, "skipped", reason))
    resources = Resources(root, settings.other_agents, is_private)
    return [*instructions.items(), *resource_items(resources), *nested_skills, *settings_items(root)]


def _credential_of(provider: Provider) -> str:
    if not (source := key_source(provider)):
        return "no key needed"
    return f"sign-in from {source}" if provider.auth == "oauth" else f"key from {source}"


async def _check_machine(diagnosis: Diagnosis, root: Path) -> None:
    try:
        nearest = next(filter(Path.exists, (paths.data_dir(), *paths.data_dir().parents)))
        with TemporaryFile(dir=nearest) as file:
            file.write(b"0")
    except OSError as error:
        diagnosis.warn(
            "data", f"Cannot write {paths.data_dir()}: {error.strerror}.", str(explain(error).hint)
        )
    if (encoding := sys.getfilesystemencoding()) != "utf-8":
        diagnosis.warn("locale", f"Commands and file names are in {encoding}, and files in UTF-8.", USE_UTF8)
    try:
        diagnosis.note("keyring", await keyring_name())
    except KeyringUnavailable as error:
        diagnosis.warn("keyring", f"The keyring {error}.", "`toh login` will use a 0600 file instead.")
    with diagnosis.checking("proxy"):
        proxies = filter(None, {proxy_for(url) for url in ("https://x.test", "http://x.test")})
        # A proxy's URL can hold a password, so only its host and port are shown.
        named = sorted(f"{variable}: {host_of(url)}" for variable, url in proxies)
        diagnosis.note("proxy", ", ".join(named) or "none")
    catalog = current_catalog()
    days = max((date.fromisoformat(utc_date()) - date.fromisoformat(catalog.date)).days, 0)
    age = f"of {catalog.date}, {plural(days, 'day')} old"
    if catalog.is_stale:
        diagnosis.warn("catalog", f"{age}, so costs are estimates", str(REFRESH))
    else:
        diagnosis.note("catalog", age)
    is_usable, about = sandbox_status(root)
    if is_usable:
        diagnosis.note("sandbox", about)
    else:
        diagnosis.warn("sandbox", "There is none, so `auto` mode asks before commands.", f"For one, {about}.")


async def _check_balance(diagnosis: Diagnosis, client: HttpClient, provider: Provider) -> None:
    """Raises for a refused key or an empty account. Any other failure is only a warning."""
    answer, why = None, "The answer was not a balance."
    try:
        route = route_of(provider, "")
        url = route.base_url.removesuffix("/v1") + provider.preset.balance_path
        answer = await fetch_json(client, route, "GET", url)
    except TohError as error:
        if error.reason == "AUTH":
            raise
        why = error.message
    match answer:
        case {"is_available": bool(is_enough), "balance_infos": list(infos)}:
            amounts = ", ".join(f"{value_at(x, 'total_balance')} {value_at(x, 'currency')}" for x in infos)
            if not is_enough:
                raise TohError("QUOTA", f"{provider.id} has too little left: {amounts}.")
            diagnosis.note("balance", f"{provider.id}: {amounts}")
        case _:
            diagnosis.warn("balance", f"The balance of {provider.id} is unknown. {why}")
