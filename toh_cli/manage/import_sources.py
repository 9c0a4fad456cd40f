"""Finds providers in other programs' files. It never runs a command from them, nor imports a sign-in."""

from __future__ import annotations

import os
import re
import sqlite3
import tomllib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from toh_cli.config.credentials import checked_key
from toh_cli.config.settings import REFERENCE, VARIABLE_NAME, is_literal_key, variables_in
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Json
from toh_cli.core.options import THINKING_LEVELS, WireApi
from toh_cli.core.paths import claude_dir, codex_dir
from toh_cli.core.secrets import Secret
from toh_cli.core.text import without_comments
from toh_cli.providers.models_dev import WIRE_OF_PACKAGE
from toh_cli.providers.route import KEY_HEADERS

_MAX_FILE_BYTES = 16 * 1024 * 1024
# Text that stands where a key should be, such as "changeme", "sk-xxx" or "<your key>", or nothing at all.
_PLACEHOLDER = (
    r"(?i)|(change|replace)[-_ ]?me|placeholder|todo|redacted|api[-_ ]?key|.*[-_ ]here|.*\*{3}.*"
    r"|(?-i:\$[A-Z_]+|[A-Z_]+_API_KEY)"
    r"|(sk-([a-z]+\d*-)*)?((your|insert|enter|paste|put|replace)[-_ ].*|[x*.…-]{3,}|…|<.*>|\[.*\]|\{.*\})"
)
_SUBSCRIPTION_TOKEN = "sk-ant-oat"
_AUTH_OF_HEADER = {"authorization": "bearer", "api-key": "azure_api_key"}

T = TypeVar("T")


class FoundProvider(Struct, frozen=True):
    name: str
    fields: Json  # The keys of a `[providers.NAME]` table.
    key: Secret | None = None


class _Table(Struct, frozen=True):
    """Part of a program's settings. A field can be missing, but one of the wrong type is an error.

    Ignoring a malformed URL would send its key to the vendor's default host.
    """

    data: Json
    source: str
    place: str = ""  # The path of keys to this table, ending in a dot, for errors.

    @classmethod
    def parse(cls, data: bytes | str | None, source: str, *, toml: bool = False) -> _Table:
        return cls(parse(data, Json, source, toml=toml), source)

    def get(self, key: str, shape: type[T]) -> T | None:
        value = self.data.get(key)
        try:
            return None if value is None else msgspec.convert(value, shape, strict=False)
        except msgspec.ValidationError as error:
            raise _unreadable(self.source, f"{self.place}{key}: {error}") from error

    def text(self, *keys: str) -> str:
        """The value of the first key that is set. Most of these programs have renamed some fields."""
        return next(filter(None, (self.get(key, str) for key in keys)), "")

    def count(self, key: str) -> int:
        return max(self.get(key, int) or 0, 0)

    def words(self, key: str) -> list[str]:
        return self.get(key, list[str]) or []

    def table(self, *keys: str) -> _Table:
        """The tables under all of the keys as one. A later one wins."""
        given = {key: table for key in keys if (table := self.get(key, Json))}
        data = {name: value for table in given.values() for name, value in table.items()}
        return _Table(data, self.source, f"{self.place}{'/'.join(given)}.")

    def texts(self, *keys: str) -> dict[str, str]:
        """A table of strings, such as headers or variables. Numbers are converted."""
        table = self.table(*keys)
        return {
            name: str(value) if isinstance(value, int | float) else table.text(name)
            for name, value in table.data.items()
            if value
        }

    def tables(self) -> dict[str, _Table]:
        return {name: self.table(name) for name in self.data}

    def rows(self, key: str) -> list[_Table]:
        rows = enumerate(self.get(key, list[Json]) or ())
        return [_Table(row, self.source, f"{self.place}{key}[{n}].") for n, row in rows]


_EMPTY = _Table({}, "")


class ImportScan:
    def __init__(self) -> None:
        self.providers: list[FoundProvider] = []
        self.notes: list[str] = []  # What was left out, and why.
        self.default_model: tuple[str, str] | None = None
        self.searched: list[Path] = []

    def add(self, name: str, /, *keys: str | None, **fields: Any) -> None:
        """`keys` are in the order in which the program tries them.

        A key or a header's value is a literal, or refers to a variable as `${NAME}`.
        """
        key, headers = None, {}
        for text in filter(None, keys):
            if variable := re.fullmatch(REFERENCE, text.strip()):
                fields.setdefault("key_env", variable[1])
            elif key := self.secret(name, text):
                break
        for header, value in fields.pop("headers", {}).items():
            auth = _AUTH_OF_HEADER.get(header.lower())
            if not is_literal_key(header, value):
                headers[header] = value
            elif not key and auth and value.startswith("Bearer ") == (auth == "bearer"):
                key, fields["auth"] = self.secret(name, value.removeprefix("Bearer ")), auth
            else:
                self.leave_out(name, f"the header {header}, which holds a key")
        self.providers.append(FoundProvider(name, _given(**fields, headers=headers), key))

    def secret(self, name: str, text: str) -> Secret | None:
        """None for text that is no API key."""
        if re.fullmatch(_PLACEHOLDER, text.strip()):
            return None
        if text.strip().startswith(_SUBSCRIPTION_TOKEN):
            self.leave_out(name, "a subscription token, which only its own program may use")
        elif variables_in(text):
            self.leave_out(name, "the key, which is put together from variables")
        else:
            try:
                return checked_key(text, f"{name}: left out the key, which")
            except TohError as error:
                self.notes.append(error.message)
        return None

    def keys_among(self, credentials: dict[str, _Table], program: str) -> dict[str, str]:
        """The API keys, by provider, among the credentials that OpenCode or Pi has saved."""
        keys = {}
        for id, entry in credentials.items():
            if entry.text("type") in ("", "api", "key", "api_key"):
                keys[id] = entry.text("key")
            else:
                self.leave_out(id, f"a sign-in, which only {program} may use")
        return keys

    def leave_out(self, name: str, what: str) -> None:
        self.notes.append(f"{name}: left out {what}.")

    def read(self, path: Path) -> _Table:
        """A missing file reads as an empty one."""
        self.searched.append(path)
        return _Table.parse(contents(path) if path.exists() else b"", str(path), toml=path.suffix == ".toml")

    def read_records(self, path: Path, table: str) -> list[Json]:
        """The rows of a table in an SQLite file. Empty if the file or the table is missing."""
        self.searched.append(path)
        if not path.exists():
            return []
        # Even a reader creates the files of a write-ahead log, unless it is told that nothing is writing.
        mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
        try:
            with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as database:
                database.row_factory = sqlite3.Row
                if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone():
                    return []
                return [dict(record) for record in database.execute(f"SELECT * FROM {table}")]
        except sqlite3.Error as error:
            raise _unreadable(str(path), error) from error


def contents(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise _unreadable(str(path), error.strerror) from error


def parse(data: bytes | str | None, shape: type[T], source: str, *, toml: bool = False) -> T:
    """TOML, or JSON with any comments."""
    try:
        if len(data or "") > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
        text = data.decode("utf-8-sig") if isinstance(data, bytes) else data or ""
        document = tomllib.loads(text) if toml else msgspec.json.decode(without_comments(text))
        return msgspec.convert(document, shape)
    except UnicodeDecodeError as error:
        raise _unreadable(source, "it is not UTF-8 text") from error
    except (ValueError, RecursionError) as error:
        raise _unreadable(source, error) from error


def _unreadable(source: str, why: object) -> TohError:
    return TohError("CONFIG", f"Cannot read {source}: {why}.", "Nothing was imported. Fix it and try again.")


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _folder(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable) or usual).expanduser()


def _with_version(url: str, version: str = "v1") -> str:
    """For programs whose base URL stops before the API's version."""
    return url and url.strip().rstrip("/").removesuffix(f"/{version}") + f"/{version}"


# Claude Code

_CLAUDE_MODELS = [
    "ANTHROPIC_MODEL",
    "model",
    *(f"ANTHROPIC_DEFAULT_{x}_MODEL" for x in ("SONNET", "OPUS", "HAIKU")),
]
_CLAUDE_ALIASES = ("default", "best", "sonnet", "opus", "haiku", "fable", "opusplan")


def _find_claude_code(scan: ImportScan) -> None:
    files = [scan.read(claude_dir() / name) for name in ("settings.json", "settings.local.json")]
    _add_claude(scan, "claude-code", *files)


def _add_claude(scan: ImportScan, name: str, *files: _Table) -> None:
    env: dict[str, str] = {}
    for settings in files:
        env |= settings.texts("env") | _given(model=settings.text("model"))
    url = env.get("ANTHROPIC_BASE_URL", "")
    token, key = (scan.secret(name, env.get(f"ANTHROPIC_{kind}", "")) for kind in ("AUTH_TOKEN", "API_KEY"))
    if not (url or token or key):
        return
    models = (env[variable].removesuffix("[1m]") for variable in _CLAUDE_MODELS if variable in env)
    lines = (line.partition(":") for line in env.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines())
    scan.add(
        name,
        *(secret.reveal() for secret in (token, key) if secret),
        vendor=None if url else "anthropic",
        base_url=_with_version(url),
        api="anthropic_messages",
        auth="bearer" if token or (not key and "ANTHROPIC_AUTH_TOKEN" in env) else "api_key",
        headers={header.strip(): value.strip() for header, colon, value in lines if colon},
        models={model: {} for model in models if model not in _CLAUDE_ALIASES},
    )


# Codex


def _find_codex(scan: ImportScan) -> None:
    config = scan.read(codex_dir() / "config.toml")
    key = scan.read(codex_dir() / "auth.json").text("OPENAI_API_KEY")
    providers, selected = config.table("model_providers").tables(), config.text("model_provider") or "openai"
    relays = [id for id, provider in providers.items() if provider.get("requires_openai_auth", bool)]
    for id in providers:
        _add_codex(scan, id, config, id, key if id in relays else "")
    # If the selected provider is a relay that takes this key, the key must not go to OpenAI.
    if key and "openai" not in providers and selected not in relays:
        _add_codex(scan, "openai", config, "openai", key)
    if model := config.text("model"):
        scan.default_model = (selected, model)


def _add_codex(scan: ImportScan, name: str, config: _Table, id: str, key: str) -> None:
    provider = config.table("model_providers").table(id)
    url = provider.text("base_url") if provider.data else config.text("openai_base_url")
    variable = provider.text("env_key")
    keys = (variable and f"${{{variable}}}", provider.text("experimental_bearer_token"), key)
    if url and (query := provider.texts("query_params")):
        url = f"{url.rstrip('/')}?{urlencode(query)}"
    from_variables = {header: f"${{{each}}}" for header, each in provider.texts("env_http_headers").items()}
    model = config.text("model") if id == (config.text("model_provider") or "openai") else ""
    scan.add(
        name,
        *keys,
        name=provider.text("name") if name == id else None,
        vendor=None if url else "openai",
        base_url=url,
        api="chat_completions" if provider.text("wire_api") == "chat" else "responses",
        auth=None if any(keys) or provider.get("requires_openai_auth", bool) else "none",
        headers=provider.texts("http_headers") | from_variables,
        models=model and {model: {}},
    )


# OpenCode, whose settings have an older and a newer shape

_OPENCODE_VARIABLE = r"\{env:(\w+)\}"


def _find_opencode(scan: ImportScan) -> None:
    providers, default = dict[str, _Table](), ""
    for name in ("config.json", "opencode.json", "opencode.jsonc"):  # A later one wins.
        config = scan.read(_opencode_folder() / name)
        providers |= config.table("provider", "providers").tables()
        if isinstance(chosen := config.data.get("model"), str):  # It can also be a table.
            default = chosen
    if default:
        id, _, model = default.partition("/")
        listed = providers.get(id, _EMPTY).table("models").table(model)
        scan.default_model = (id, listed.text("modelID", "id") or model)
    data = _folder("XDG_DATA_HOME", "~/.local/share") / "opencode"
    saved, database = scan.read(data / "auth.json").tables(), data / "opencode.db"
    for record in scan.read_records(database, "credential"):
        if record.get("active") != 0:  # A replaced key stays as an inactive record.
            saved[str(record.get("integration_id"))] = _Table.parse(record.get("value"), str(database))
    keys = scan.keys_among(saved, "OpenCode")
    for id in providers | keys:
        _add_opencode(scan, id, providers.get(id, _EMPTY), keys.get(id))


def _add_opencode(scan: ImportScan, name: str, provider: _Table, saved_key: str | None = None) -> None:
    options = provider.table("options", "settings")
    url = options.text("baseURL") or provider.text("api")  # toh's URLs cannot refer to a variable.
    url = re.sub(_OPENCODE_VARIABLE, lambda match: os.environ.get(match[1], match[0]), url)
    api = WIRE_OF_PACKAGE.get(provider.text("package", "npm").removeprefix("aisdk:")) if url else None
    headers = {}
    for header, value in (options.texts("headers") | provider.texts("headers")).items():
        if "{file:" in value:
            scan.leave_out(name, f"the header {header}, which comes from a file")
        else:
            headers[header] = re.sub(_OPENCODE_VARIABLE, r"${\1}", value)
    models = {
        model.text("modelID", "id") or id: _given(
            context_window=model.table("limit").count("context"),
            max_tokens=model.table("limit").count("output"),
            images="image" in model.table("modalities", "capabilities").words("input"),
        )
        for id, model in provider.table("models").tables().items()
    }
    scan.add(
        name,
        _opencode_key(scan, name, options.text("apiKey")),
        saved_key,
        name=provider.text("name"),
        base_url=url,
        api=api,
        auth="api_key" if api in KEY_HEADERS else None,
        headers=headers,
        models=models,
    )


def _opencode_folder() -> Path:
    return _folder("XDG_CONFIG_HOME", "~/.config") / "opencode"


def _opencode_key(scan: ImportScan, name: str, value: str) -> str | None:
    if not (file := re.fullmatch(r"\{file:(.+)\}", value.strip())):
        return re.sub(_OPENCODE_VARIABLE, r"${\1}", value)
    try:
        return contents(_opencode_folder() / os.path.expanduser(file[1])).decode(errors="replace")
    except TohError as error:
        scan.notes.append(f"{name}: left out the key. {error.message}")
        return None


# Pi

_PI_WIRES: dict[str, WireApi] = {
    "openai-completions": "chat_completions",
    "openai-responses": "responses",
    "azure-openai-responses": "responses",
    "anthropic-messages": "anthropic_messages",
    "google-generative-ai": "google_generative_ai",
}
# Pi's built-in providers whose names mean something else, or nothing, in the catalog.
_PI_VENDORS = {"zai": "zai-coding-plan", "zai-coding-cn": "zhipuai-coding-plan"}


def _find_pi(scan: ImportScan) -> None:
    home = _folder("PI_CODING_AGENT_DIR", "~/.pi/agent")
    providers = scan.read(home / "models.json").table("providers").tables()
    keys = scan.keys_among(scan.read(home / "auth.json").tables(), "Pi")
    for id in providers | keys:
        _add_pi(scan, id, providers.get(id, _EMPTY), keys.get(id, ""))


def _add_pi(scan: ImportScan, name: str, provider: _Table, saved_key: str = "") -> None:
    def value_of(text: str, what: str) -> str:
        if text.startswith("!"):
            scan.leave_out(name, f"{what}, which comes from a command")
            return ""
        return re.sub(rf"(^|\s)\$({VARIABLE_NAME})$", r"\1${\2}", text)

    listed = [each for each in provider.rows("models") if each.text("type") not in ("image", "classifier")]
    format, url = (provider.text(key) or next(iter(listed), _EMPTY).text(key) for key in ("api", "baseUrl"))
    if format and format not in _PI_WIRES:
        scan.leave_out(name, f"the provider, because toh does not speak {format}")
        return
    models = {}
    for model in listed:
        if model.text("baseUrl") in ("", url):
            models[model.text("id")] = _pi_model(model, format)
        else:
            scan.leave_out(name, f"{model.text('id')}, which has a URL of its own")
    api = _PI_WIRES.get(format) or ("anthropic_messages" if url and name == "anthropic" else None)
    headers = {each: value_of(text, f"the header {each}") for each, text in provider.texts("headers").items()}
    scan.add(
        name,
        value_of(saved_key, "the key"),
        value_of(provider.text("apiKey"), "the key"),
        name=provider.text("name"),
        vendor=None if url else _PI_VENDORS.get(name),
        base_url=_with_version(url) if api == "anthropic_messages" else url,
        api=api,
        auth="api_key" if api in KEY_HEADERS and not provider.get("authHeader", bool) else None,
        headers=_given(**headers),
        models=models,
    )


def _pi_model(model: _Table, format: str) -> Json:
    # Pi's map removes a level with null. The two highest levels exist only if the map names them.
    mapped = {level: level for level in THINKING_LEVELS[:-2]} | model.table("thinkingLevelMap").data
    levels = [level for level in THINKING_LEVELS if mapped.get(level) is not None]
    return _given(
        context_window=model.count("contextWindow"),
        max_tokens=model.count("maxTokens"),
        images="image" in model.words("input"),
        thinking_levels=model.get("reasoning", bool) and levels,
        api=model.text("api") != format and _PI_WIRES.get(model.text("api")),
    )


# CC Switch, each of whose profiles holds the settings of another program


def _find_cc_switch(scan: ImportScan) -> None:
    for app, name, settings in _cc_switch_profiles(scan, Path("~/.cc-switch").expanduser()):
        try:
            if add := _CC_SWITCH_APPS.get(app):
                add(scan, name, _Table.parse(settings, f"CC Switch's profile {name}"))
            else:
                scan.leave_out(name, f"the profile, which is for {app}")
        except TohError as error:
            scan.notes.append(error.message)


def _cc_switch_profiles(scan: ImportScan, home: Path) -> list[tuple[str, str, bytes | str | None]]:
    """The program, the name and the settings of each."""
    if records := scan.read_records(home / "cc-switch.db", "providers"):
        return [
            (str(each.get("app_type")), str(each.get("name") or each.get("id")), each.get("settings_config"))
            for each in records
        ]
    config = scan.read(home / "config.json")  # Older versions have no database.
    return [
        (app, profile.text("name") or id, msgspec.json.encode(profile.data.get("settingsConfig", {})))
        for app, section in config.data.items()
        if isinstance(section, dict)  # Skips the file's version number.
        for id, profile in config.table(app).table("providers").tables().items()
    ]


def _add_codex_profile(scan: ImportScan, name: str, profile: _Table) -> None:
    config = _Table.parse(profile.text("config"), profile.source, toml=True)
    id, key = config.text("model_provider") or "openai", profile.table("auth").text("OPENAI_API_KEY")
    if key or id in config.table("model_providers").data:
        _add_codex(scan, name, config, id, key)


def _add_gemini(scan: ImportScan, name: str, profile: _Table) -> None:
    variables = ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "GEMINI_MODEL")
    key, url, model = map(profile.table("env").text, variables)
    if key or url:
        place = {"base_url": _with_version(url, "v1beta")} if url else {"vendor": "google"}
        scan.add(name, key, **place, api="google_generative_ai", auth="api_key", models=model and {model: {}})


_CC_SWITCH_APPS: dict[str, Callable[[ImportScan, str, _Table], None]] = {
    "claude": _add_claude,
    "claude-desktop": _add_claude,
    "codex": _add_codex_profile,
    "grokbuild": _add_codex_profile,
    "gemini": _add_gemini,
    "opencode": _add_opencode,
    "pi": _add_pi,
}
PROGRAMS = {
    "claude-code": _find_claude_code,
    "codex": _find_codex,
    "opencode": _find_opencode,
    "pi": _find_pi,
    "cc-switch": _find_cc_switch,
}
