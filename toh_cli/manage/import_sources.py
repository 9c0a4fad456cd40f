"""The providers in other programs' files. A command in those is never run, and a sign-in is never read."""

import os
import re
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Struct, field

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

T = TypeVar("T")

_MAX_FILE_BYTES = 16 * 1024 * 1024
_PLACEHOLDER = (
    r"(?i)|(change|replace)[-_ ]?me|placeholder|todo|api[-_ ]?key|.*[-_ ]here"
    r"|(sk-([a-z]+\d*-)*)?((your|insert|enter|paste|replace)[-_ ].*|[x*.…-]{3,}|…|<.*>|\[.*\]|\{.*\})"
)
_SUBSCRIPTION_TOKEN = "sk-ant-oat"
_AUTH_OF_HEADER = {"authorization": "bearer", "api-key": "azure_api_key"}

_MODEL_VARIABLES = [f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("SONNET", "OPUS", "HAIKU")]
_ALIASES = ("default", "best", "sonnet", "opus", "haiku", "fable", "opusplan")

_VARIABLE = r"\{env:(\w+)\}"

_WIRES: dict[str, WireApi] = {
    "openai-completions": "chat_completions",
    "openai-responses": "responses",
    "azure-openai-responses": "responses",
    "anthropic-messages": "anthropic_messages",
    "google-generative-ai": "google_generative_ai",
}
# Pi's built-in providers whose names mean something else, or nothing, in the catalog.
_VENDORS = {"zai": "zai-coding-plan", "zai-coding-cn": "zhipuai-coding-plan"}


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
        for header, value in (fields.pop("headers", None) or {}).items():
            auth = _AUTH_OF_HEADER.get(header.lower())
            if not is_literal_key(header, value):
                headers[header] = value
            elif not key and auth and value.startswith("Bearer ") == (auth == "bearer"):
                key, fields["auth"] = self.secret(name, value.removeprefix("Bearer ")), auth
            else:
                self.leave_out(name, f"the header {header}, which holds a key")
        given = {field: value for field, value in (fields | {"headers": headers}).items() if value}
        self.providers.append(FoundProvider(name, given, key))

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

    def leave_out(self, name: str, what: str) -> None:
        self.notes.append(f"{name}: left out {what}.")

    def read(self, path: Path, shape: type[T], *, toml: bool = False) -> T:
        """A missing file reads as an empty one."""
        self.searched.append(path)
        return parse(contents(path) if path.exists() else b"", shape, str(path), toml=toml)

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


def folder(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable) or usual).expanduser()


def model_override(
    context_window: int | None = None, max_tokens: int | None = None, images: bool = False
) -> Json:
    stated = {"context_window": context_window, "max_tokens": max_tokens, "images": images}
    return {field: value for field, value in stated.items() if value and value > 0}


def with_version(url: str | None, version: str = "v1") -> str | None:
    """For programs whose base URL stops before the API's version."""
    return url and url.strip().rstrip("/").removesuffix(f"/{version}") + f"/{version}"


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
        if toml:
            return msgspec.convert(tomllib.loads(text), shape)
        return msgspec.json.decode(without_comments(text), type=shape, strict=False)
    except UnicodeDecodeError as error:
        raise _unreadable(source, "it is not UTF-8 text") from error
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise _unreadable(source, error) from error


def _unreadable(source: str, why: object) -> TohError:
    return TohError("CONFIG", f"Cannot read {source}: {why}.", "Nothing was imported. Fix it and try again.")


class ClaudeSettings(Struct):
    env: dict[str, Any] = {}
    model: str | None = None


def _find_claude_code(scan: ImportScan) -> None:
    home = claude_dir()
    shared, local = (
        scan.read(home / name, ClaudeSettings) for name in ("settings.json", "settings.local.json")
    )
    _add_claude(scan, "claude-code", ClaudeSettings(shared.env | local.env, local.model or shared.model))


def _add_claude(scan: ImportScan, name: str, settings: ClaudeSettings) -> None:
    env = {variable: str(value) for variable, value in settings.env.items() if value}
    url = env.get("ANTHROPIC_BASE_URL")
    token, key = (scan.secret(name, env.get(f"ANTHROPIC_{kind}", "")) for kind in ("AUTH_TOKEN", "API_KEY"))
    secret = token or key
    if not (url or secret):
        return
    named = [env.get("ANTHROPIC_MODEL"), settings.model, *map(env.get, _MODEL_VARIABLES)]
    models = [model.removesuffix("[1m]") for model in named if model]
    lines = [line.partition(":") for line in env.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines()]
    scan.add(
        name,
        secret.reveal() if secret else None,
        vendor=None if url else "anthropic",
        base_url=with_version(url),
        api="anthropic_messages",
        auth="bearer" if token or (not key and "ANTHROPIC_AUTH_TOKEN" in env) else "api_key",
        headers={header.strip(): value.strip() for header, colon, value in lines if colon},
        models={model: {} for model in models if model not in _ALIASES},
    )


class _CodexProvider(Struct):
    name: str | None = None
    base_url: str | None = None
    wire_api: str = "responses"
    env_key: str | None = None
    experimental_bearer_token: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    query_params: dict[str, str] = {}
    requires_openai_auth: bool = False


class CodexConfig(Struct):
    model: str | None = None
    model_provider: str = "openai"
    openai_base_url: str | None = None
    model_providers: dict[str, _CodexProvider] = {}


class CodexAuth(Struct):
    key: str | None = field(default=None, name="OPENAI_API_KEY")


def _find_codex(scan: ImportScan) -> None:
    home = codex_dir()
    config = scan.read(home / "config.toml", CodexConfig, toml=True)
    key = scan.read(home / "auth.json", CodexAuth).key
    for id, provider in config.model_providers.items():
        _add_codex(scan, id, config, id, key if provider.requires_openai_auth else None)
    # With a relay selected that takes this key, the key is the relay's and must not go to OpenAI.
    selected = config.model_providers.get(config.model_provider)
    if key and "openai" not in config.model_providers and not (selected and selected.requires_openai_auth):
        _add_codex(scan, "openai", config, "openai", key)
    if config.model:
        scan.default_model = (config.model_provider, config.model)


def _add_codex(scan: ImportScan, name: str, config: CodexConfig, id: str, key: str | None) -> None:
    provider = config.model_providers.get(id, _CodexProvider(base_url=config.openai_base_url))
    keys = (provider.env_key and f"${{{provider.env_key}}}", provider.experimental_bearer_token, key)
    url = provider.base_url
    if url and provider.query_params:
        url = f"{url.rstrip('/')}?{urlencode(provider.query_params)}"
    from_variables = {header: f"${{{variable}}}" for header, variable in provider.env_http_headers.items()}
    headers = provider.http_headers | from_variables
    keyless = not (any(keys) or provider.requires_openai_auth)
    scan.add(
        name,
        *keys,
        name=provider.name if name == id else None,
        vendor=None if url else "openai",
        base_url=url,
        api="chat_completions" if provider.wire_api == "chat" else "responses",
        auth="none" if keyless else None,
        headers=headers,
        models={config.model: {}} if config.model and id == config.model_provider else None,
    )


class _OpenCodeOptions(Struct):
    base_url: str | None = field(default=None, name="baseURL")
    key: str | None = field(default=None, name="apiKey")
    headers: dict[str, str] = {}


class _Limit(Struct):
    context: int | None = None
    output: int | None = None


class _Inputs(Struct):
    input: list[str] = []


class _OpenCodeModel(Struct):
    id: str | None = None
    newer_id: str | None = field(default=None, name="modelID")
    limit: _Limit = field(default_factory=_Limit)
    modalities: _Inputs | None = None
    capabilities: _Inputs | None = None


class OpenCodeProvider(Struct):
    name: str | None = None
    npm: str = ""
    package: str = ""
    api: str | None = None
    options: _OpenCodeOptions = field(default_factory=_OpenCodeOptions)
    settings: _OpenCodeOptions | None = None
    headers: dict[str, str] = {}
    models: dict[str, _OpenCodeModel] = {}


class _OpenCodeConfig(Struct):
    model: object = None
    provider: dict[str, OpenCodeProvider] = {}
    providers: dict[str, OpenCodeProvider] = {}


class _OpenCodeCredential(Struct):
    type: str = "api"
    key: str | None = None


def _find_opencode(scan: ImportScan) -> None:
    providers: dict[str, OpenCodeProvider] = {}
    default = ""
    for name in ("config.json", "opencode.json", "opencode.jsonc"):  # A later one wins.
        config = scan.read(_home() / name, _OpenCodeConfig)
        providers |= config.provider | config.providers
        if isinstance(config.model, str):
            default = config.model
    if default:
        id, _, model = default.partition("/")
        listed = providers.get(id, OpenCodeProvider()).models.get(model, _OpenCodeModel())
        scan.default_model = (id, listed.newer_id or listed.id or model)
    keys = _saved_keys(scan, folder("XDG_DATA_HOME", "~/.local/share") / "opencode")
    for id in {**providers, **keys}:
        _add_opencode(scan, id, providers.get(id, OpenCodeProvider()), keys.get(id))


def _add_opencode(
    scan: ImportScan, name: str, provider: OpenCodeProvider, saved_key: str | None = None
) -> None:
    options = provider.settings or provider.options
    url = options.base_url or provider.api
    if url:  # A provider's URL cannot refer to a variable.
        url = re.sub(_VARIABLE, lambda match: os.environ.get(match[1], match[0]), url)
    package = provider.package.removeprefix("aisdk:") or provider.npm
    api = WIRE_OF_PACKAGE.get(package) if url else None
    headers = {}
    for header, value in (options.headers | provider.headers).items():
        if "{file:" in value:
            scan.leave_out(name, f"the header {header}, which comes from a file")
        else:
            headers[header] = _with_variables(value)
    scan.add(
        name,
        _key(scan, name, options.key or ""),
        saved_key,
        name=provider.name,
        base_url=url,
        api=api,
        auth="api_key" if api in KEY_HEADERS else None,
        headers=headers,
        models={
            model.newer_id or model.id or id: model_override(
                model.limit.context,
                model.limit.output,
                images="image" in (model.capabilities or model.modalities or _Inputs()).input,
            )
            for id, model in provider.models.items()
        },
    )


def _home() -> Path:
    return folder("XDG_CONFIG_HOME", "~/.config") / "opencode"


def _with_variables(value: str) -> str:
    return re.sub(_VARIABLE, r"${\1}", value)


def _key(scan: ImportScan, name: str, value: str) -> str | None:
    if not (file := re.fullmatch(r"\{file:(.+)\}", value.strip())):
        return _with_variables(value)
    try:
        return contents(_home() / os.path.expanduser(file[1])).decode(errors="replace")
    except TohError as error:
        scan.notes.append(f"{name}: left out the key. {error.message}")
        return None


def _saved_keys(scan: ImportScan, home: Path) -> dict[str, str]:
    saved = scan.read(home / "auth.json", dict[str, _OpenCodeCredential])
    database = home / "opencode.db"
    for record in scan.read_table(database, "credential"):
        if record.get("active") != 0:  # A replaced key stays as an inactive record.
            saved[str(record.get("integration_id"))] = parse(
                record.get("value"), _OpenCodeCredential, str(database)
            )
    keys = {id: entry.key for id, entry in saved.items() if entry.type in ("api", "key") and entry.key}
    for id in sorted(saved.keys() - keys.keys()):
        scan.leave_out(id, "a sign-in, which only OpenCode may use")
    return keys


class _PiModel(Struct, rename="camel"):
    id: str
    type: str = ""
    api: str = ""
    base_url: str | None = None
    reasoning: bool = False
    input: list[str] = []
    context_window: int | None = None
    max_tokens: int | None = None
    thinking_level_map: dict[str, object] = {}


class PiProvider(Struct, rename="camel"):
    name: str | None = None
    base_url: str | None = None
    api: str = ""
    api_key: str | None = None
    auth_header: bool = False
    headers: dict[str, str] = {}
    models: list[_PiModel] = []


class _PiModels(Struct):
    providers: dict[str, PiProvider] = {}


class _PiCredential(Struct):
    type: str = ""
    key: str | None = None


def _find_pi(scan: ImportScan) -> None:
    home = folder("PI_CODING_AGENT_DIR", "~/.pi/agent")
    providers = scan.read(home / "models.json", _PiModels).providers
    saved = scan.read(home / "auth.json", dict[str, _PiCredential])
    keys = {id: entry.key for id, entry in saved.items() if entry.type == "api_key"}
    for id in sorted(saved.keys() - keys.keys()):
        scan.leave_out(id, "a sign-in, which only Pi may use")
    for id in {**providers, **keys}:
        _add_pi(scan, id, providers.get(id, PiProvider()), keys.get(id))


def _add_pi(scan: ImportScan, name: str, provider: PiProvider, saved_key: str | None = None) -> None:
    def value_of(text: str | None, what: str) -> str:
        if text and text.startswith("!"):
            scan.leave_out(name, f"{what}, which comes from a command")
            return ""
        return re.sub(rf"(^|\s)\$({VARIABLE_NAME})$", r"\1${\2}", text or "")

    models = [model for model in provider.models if model.type not in ("image", "classifier")]
    format = provider.api or next((model.api for model in models), "")
    url = provider.base_url or next((model.base_url for model in models), None)
    if format and format not in _WIRES:
        scan.leave_out(name, f"the provider, because toh does not speak {format}")
        return
    elsewhere = [model for model in models if model.base_url not in (None, url)]
    for model in elsewhere:
        scan.leave_out(name, f"{model.id}, which has a URL of its own")
    api = _WIRES.get(format) or ("anthropic_messages" if url and name == "anthropic" else None)
    own_header = api in KEY_HEADERS and not provider.auth_header
    headers = {header: value_of(value, f"the header {header}") for header, value in provider.headers.items()}
    scan.add(
        name,
        value_of(saved_key, "the key"),
        value_of(provider.api_key, "the key"),
        name=provider.name,
        vendor=None if url else _VENDORS.get(name),
        base_url=with_version(url) if api == "anthropic_messages" else url,
        api=api,
        auth="api_key" if own_header else None,
        headers={header: value for header, value in headers.items() if value},
        models={model.id: _override(model, format) for model in models if model not in elsewhere},
    )


def _override(model: _PiModel, format: str) -> Json:
    fields = model_override(model.context_window, model.max_tokens, "image" in model.input)
    if model.reasoning:
        # The map takes a level away with null, and adds the two highest by naming them.
        levels = {level: level for level in THINKING_LEVELS[:-2]} | model.thinking_level_map
        fields["thinking_levels"] = [level for level in THINKING_LEVELS if levels.get(level) is not None]
    if model.api != format and model.api in _WIRES:
        fields["api"] = _WIRES[model.api]
    return fields


class _Codex(Struct):
    auth: CodexAuth = field(default_factory=CodexAuth)
    config: str | None = None


class _Gemini(Struct):
    env: dict[str, str] = {}


def _find_cc_switch(scan: ImportScan) -> None:
    for app, name, settings in _profiles(scan, Path("~/.cc-switch").expanduser()):
        try:
            _add_profile(scan, app, name, settings)
        except TohError as error:
            scan.notes.append(error.message)


def _profiles(scan: ImportScan, home: Path) -> list[tuple[str, str, bytes | str | None]]:
    if records := scan.read_table(home / "cc-switch.db", "providers"):
        return [
            (
                str(record.get("app_type")),
                str(record.get("name") or record.get("id")),
                record.get("settings_config"),
            )
            for record in records
        ]
    older = scan.read(home / "config.json", dict[str, Any])
    return [
        (app, str(profile.get("name") or id), msgspec.json.encode(profile.get("settingsConfig") or {}))
        for app, section in older.items()
        if isinstance(section, dict) and isinstance(section.get("providers"), dict)
        for id, profile in section["providers"].items()
        if isinstance(profile, dict)
    ]


def _add_profile(scan: ImportScan, app: str, name: str, settings: bytes | str | None) -> None:
    source = f"CC Switch's profile {name}"
    match app:
        case "claude" | "claude-desktop":
            _add_claude(scan, name, parse(settings, ClaudeSettings, source))
        case "codex" | "grokbuild":
            profile = parse(settings, _Codex, source)
            config = parse(profile.config, CodexConfig, source, toml=True)
            if profile.auth.key or config.model_provider in config.model_providers:
                _add_codex(scan, name, config, config.model_provider, profile.auth.key)
        case "gemini":
            _add_gemini(scan, name, parse(settings, _Gemini, source).env)
        case "opencode":
            _add_opencode(scan, name, parse(settings, OpenCodeProvider, source))
        case "pi":
            _add_pi(scan, name, parse(settings, PiProvider, source))
        case _:
            scan.leave_out(name, f"the profile, which is for {app}")


def _add_gemini(scan: ImportScan, name: str, env: dict[str, str]) -> None:
    key, url, model = (env.get(each) for each in ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "GEMINI_MODEL"))
    if key or url:
        scan.add(
            name,
            key,
            vendor=None if url else "google",
            base_url=with_version(url, "v1beta"),
            api="google_generative_ai",
            auth="api_key",
            models={model: {}} if model else None,
        )


PROGRAMS = {
    "claude-code": _find_claude_code,
    "codex": _find_codex,
    "opencode": _find_opencode,
    "pi": _find_pi,
    "cc-switch": _find_cc_switch,
}
