"""The providers in other programs' files. A command in those is never run, and a sign-in is never read."""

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
from toh_cli.providers.discovery import count_at, list_at, typed_at
from toh_cli.providers.models_dev import WIRE_OF_PACKAGE
from toh_cli.providers.route import KEY_HEADERS

_MAX_FILE_BYTES = 16 * 1024 * 1024
_PLACEHOLDER = (
    r"(?i)|(change|replace)[-_ ]?me|placeholder|todo|api[-_ ]?key|.*[-_ ]here"
    r"|(sk-([a-z]+\d*-)*)?((your|insert|enter|paste|replace)[-_ ].*|[x*.…-]{3,}|…|<.*>|\[.*\]|\{.*\})"
)
_SUBSCRIPTION_TOKEN = "sk-ant-oat"
_AUTH_OF_HEADER = {"authorization": "bearer", "api-key": "azure_api_key"}

T = TypeVar("T")


class FoundProvider(Struct, frozen=True):
    name: str
    fields: Json  # The keys of a `[providers.NAME]` table.
    key: Secret | None = None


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

    def keys_among(self, credentials: Json, program: str) -> dict[str, str]:
        """By provider, from the credentials that OpenCode or Pi has saved."""
        keys = {}
        for id, entry in credentials.items():
            if typed_at(entry, "type", "api") in ("api", "key", "api_key"):
                keys[id] = typed_at(entry, "key", "")
            else:
                self.leave_out(id, f"a sign-in, which only {program} may use")
        return keys

    def leave_out(self, name: str, what: str) -> None:
        self.notes.append(f"{name}: left out {what}.")

    def read(self, path: Path) -> Json:
        """A missing file reads as an empty one."""
        self.searched.append(path)
        return parse(contents(path) if path.exists() else b"", Json, str(path), toml=path.suffix == ".toml")

    def read_table(self, path: Path, table: str) -> list[Json]:
        """The records of a table in an SQLite file, if there are both."""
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


def _text(table: object, *paths: str) -> str:
    """The first that is given. Most of these programs have renamed a field at some time."""
    return next(filter(None, (typed_at(table, path, "") for path in paths)), "")


def _table(table: object, *paths: str) -> Json:
    """Those at all of the paths, of which a later one wins."""
    return {name: value for path in paths for name, value in typed_at(table, path, Json()).items()}


def _texts(table: object, *paths: str) -> dict[str, str]:
    return {name: str(value) for name, value in _table(table, *paths).items() if value}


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


def _add_claude(scan: ImportScan, name: str, *files: Json) -> None:
    env: dict[str, str] = {}
    for settings in files:
        env |= _texts(settings, "env") | _given(model=_text(settings, "model"))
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
    key = _text(scan.read(codex_dir() / "auth.json"), "OPENAI_API_KEY")
    providers, selected = _table(config, "model_providers"), _text(config, "model_provider") or "openai"
    relays = [id for id in providers if typed_at(providers[id], "requires_openai_auth", False)]
    for id in providers:
        _add_codex(scan, id, config, id, key if id in relays else "")
    # With a relay selected that takes this key, the key is the relay's and must not go to OpenAI.
    if key and "openai" not in providers and selected not in relays:
        _add_codex(scan, "openai", config, "openai", key)
    if model := _text(config, "model"):
        scan.default_model = (selected, model)


def _add_codex(scan: ImportScan, name: str, config: Json, id: str, key: str) -> None:
    provider = _table(config, "model_providers").get(id, {"base_url": config.get("openai_base_url")})
    variable, url = _text(provider, "env_key"), _text(provider, "base_url")
    keys = (variable and f"${{{variable}}}", _text(provider, "experimental_bearer_token"), key)
    if url and (query := _texts(provider, "query_params")):
        url = f"{url.rstrip('/')}?{urlencode(query)}"
    from_variables = {header: f"${{{each}}}" for header, each in _texts(provider, "env_http_headers").items()}
    model = _text(config, "model") if id == config.get("model_provider", "openai") else ""
    scan.add(
        name,
        *keys,
        name=_text(provider, "name") if name == id else None,
        vendor=None if url else "openai",
        base_url=url,
        api="chat_completions" if _text(provider, "wire_api") == "chat" else "responses",
        auth=None if any(keys) or typed_at(provider, "requires_openai_auth", False) else "none",
        headers=_texts(provider, "http_headers") | from_variables,
        models=model and {model: {}},
    )


# OpenCode, whose settings have an older and a newer shape

_OPENCODE_VARIABLE = r"\{env:(\w+)\}"


def _find_opencode(scan: ImportScan) -> None:
    providers, default = Json(), ""
    for name in ("config.json", "opencode.json", "opencode.jsonc"):  # A later one wins.
        config = scan.read(_opencode_folder() / name)
        providers |= _table(config, "provider", "providers")
        default = _text(config, "model") or default
    if default:
        id, _, model = default.partition("/")
        scan.default_model = (
            id,
            _text(_table(providers.get(id), "models").get(model), "modelID", "id") or model,
        )
    data = _folder("XDG_DATA_HOME", "~/.local/share") / "opencode"
    saved, database = scan.read(data / "auth.json"), data / "opencode.db"
    for record in scan.read_table(database, "credential"):
        if record.get("active") != 0:  # A replaced key stays as an inactive record.
            saved[str(record.get("integration_id"))] = parse(record.get("value"), Json, str(database))
    keys = scan.keys_among(saved, "OpenCode")
    for id in providers | keys:
        _add_opencode(scan, id, providers.get(id, {}), keys.get(id))


def _add_opencode(scan: ImportScan, name: str, provider: Json, saved_key: str | None = None) -> None:
    options = _table(provider, "options", "settings")
    url = _text(options, "baseURL") or _text(provider, "api")  # toh's cannot refer to a variable.
    url = re.sub(_OPENCODE_VARIABLE, lambda match: os.environ.get(match[1], match[0]), url)
    api = WIRE_OF_PACKAGE.get(_text(provider, "package", "npm").removeprefix("aisdk:")) if url else None
    headers = {}
    for header, value in (_texts(options, "headers") | _texts(provider, "headers")).items():
        if "{file:" in value:
            scan.leave_out(name, f"the header {header}, which comes from a file")
        else:
            headers[header] = re.sub(_OPENCODE_VARIABLE, r"${\1}", value)
    models = {
        _text(model, "modelID", "id") or id: _given(
            context_window=count_at(model, "limit.context"),
            max_tokens=count_at(model, "limit.output"),
            images="image" in list_at(model, "capabilities.input") + list_at(model, "modalities.input"),
        )
        for id, model in _table(provider, "models").items()
    }
    scan.add(
        name,
        _opencode_key(scan, name, _text(options, "apiKey")),
        saved_key,
        name=_text(provider, "name"),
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
# Its built-in providers whose names mean something else, or nothing, in the catalog.
_PI_VENDORS = {"zai": "zai-coding-plan", "zai-coding-cn": "zhipuai-coding-plan"}


def _find_pi(scan: ImportScan) -> None:
    home = _folder("PI_CODING_AGENT_DIR", "~/.pi/agent")
    providers = _table(scan.read(home / "models.json"), "providers")
    keys = scan.keys_among(scan.read(home / "auth.json"), "Pi")
    for id in providers | keys:
        _add_pi(scan, id, providers.get(id, {}), keys.get(id, ""))


def _add_pi(scan: ImportScan, name: str, provider: Json, saved_key: str = "") -> None:
    def value_of(text: str, what: str) -> str:
        if text.startswith("!"):
            scan.leave_out(name, f"{what}, which comes from a command")
            return ""
        return re.sub(rf"(^|\s)\$({VARIABLE_NAME})$", r"\1${\2}", text)

    listed = [
        each for each in list_at(provider, "models") if _text(each, "type") not in ("image", "classifier")
    ]
    format, url = (_text(provider, key) or _text(next(iter(listed), None), key) for key in ("api", "baseUrl"))
    if format and format not in _PI_WIRES:
        scan.leave_out(name, f"the provider, because toh does not speak {format}")
        return
    models = {}
    for model in listed:
        if _text(model, "baseUrl") in ("", url):
            models[_text(model, "id")] = _pi_model(model, format)
        else:
            scan.leave_out(name, f"{_text(model, 'id')}, which has a URL of its own")
    api = _PI_WIRES.get(format) or ("anthropic_messages" if url and name == "anthropic" else None)
    headers = {
        each: value_of(text, f"the header {each}") for each, text in _texts(provider, "headers").items()
    }
    scan.add(
        name,
        value_of(saved_key, "the key"),
        value_of(_text(provider, "apiKey"), "the key"),
        name=_text(provider, "name"),
        vendor=None if url else _PI_VENDORS.get(name),
        base_url=_with_version(url) if api == "anthropic_messages" else url,
        api=api,
        auth="api_key" if api in KEY_HEADERS and not typed_at(provider, "authHeader", False) else None,
        headers=_given(**headers),
        models=models,
    )


def _pi_model(model: Json, format: str) -> Json:
    # The map takes a level away with null, and adds the two highest by naming them.
    mapped = {level: level for level in THINKING_LEVELS[:-2]} | _table(model, "thinkingLevelMap")
    levels = [level for level in THINKING_LEVELS if mapped.get(level) is not None]
    return _given(
        context_window=count_at(model, "contextWindow"),
        max_tokens=count_at(model, "maxTokens"),
        images="image" in list_at(model, "input"),
        thinking_levels=typed_at(model, "reasoning", False) and levels,
        api=_text(model, "api") != format and _PI_WIRES.get(_text(model, "api")),
    )


# CC Switch, each of whose profiles holds the settings of another program


def _find_cc_switch(scan: ImportScan) -> None:
    home = Path("~/.cc-switch").expanduser()
    profiles = [
        (str(record.get("app_type")), _text(record, "name", "id"), record.get("settings_config"))
        for record in scan.read_table(home / "cc-switch.db", "providers")
    ] or [
        (app, _text(profile, "name") or id, msgspec.json.encode(_table(profile, "settingsConfig")))
        for app, section in scan.read(home / "config.json").items()  # From before it had a database.
        for id, profile in _table(section, "providers").items()
    ]
    for app, name, settings in profiles:
        source = f"CC Switch's profile {name}"
        try:
            if add := _CC_SWITCH_APPS.get(app):
                add(scan, name, parse(settings, Json, source))
            else:
                scan.leave_out(name, f"the profile, which is for {app}")
        except TohError as error:
            scan.notes.append(error.message)


def _add_codex_profile(scan: ImportScan, name: str, profile: Json) -> None:
    config = parse(_text(profile, "config"), Json, f"CC Switch's profile {name}", toml=True)
    id, key = _text(config, "model_provider") or "openai", _text(profile, "auth.OPENAI_API_KEY")
    if key or id in _table(config, "model_providers"):
        _add_codex(scan, name, config, id, key)


def _add_gemini(scan: ImportScan, name: str, profile: Json) -> None:
    variables = ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "GEMINI_MODEL")
    key, url, model = (_text(profile, f"env.{each}") for each in variables)
    if key or url:
        place = {"base_url": _with_version(url, "v1beta")} if url else {"vendor": "google"}
        scan.add(name, key, **place, api="google_generative_ai", auth="api_key", models=model and {model: {}})


_CC_SWITCH_APPS: dict[str, Callable[[ImportScan, str, Json], None]] = {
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
