"""`config.toml` as checked types. A field left as None follows the preset or the catalog."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from urllib.parse import parse_qsl, urlsplit

import msgspec
from msgspec import Meta, Struct, field

from toh_cli.core import paths
from toh_cli.core.errors import Hint, TohError, login_command
from toh_cli.core.messages import Json
from toh_cli.core.options import AuthKind, Mode, Thinking, ThinkingLevel, ToolSet, WireApi
from toh_cli.core.text import syntax_problem

VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
REFERENCE = rf"\$\{{({VARIABLE_NAME})\}}"
_EXPANSION = rf"\$\{{({VARIABLE_NAME})(?::-([^}}]*))?\}}"  # A reference, with or without a default.

KEY_IN_SETTINGS = "A key does not belong in settings"

_SECRET_NAME = r"(?i)(authorization|(^|[-_])(auth|pat|cookie)|api[-_]?key|token|secret|password)$"
_KEY_SHAPE = (
    r"\b(sk|gsk|xai|nvapi|pplx|csk|hf|gh[pousr]|github_pat|glpat|xox[abp])[-_][\w-]{12,}"
    r"|\bAIza[\w-]{20,}|\b[Bb]earer +\S{8,}"
)
_NEVER_SECRET = ("USER", "LOGNAME", "HOME", "HOSTNAME", "PWD", "PATH", "SHELL", "LANG")
_MIN_KEY_LENGTH = 16  # Below this, a "key" is more likely a label such as a routing key.

Count = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(gt=0)]

_HOUR = 3600
_DAY = 24 * _HOUR

# Each setting on the left may not exceed the one on the right.
BOUNDS = {
    "count_step": "max_images",
    "request_bytes_step": "max_request_bytes",
    "inline_bytes_step": "max_inline_bytes",
    "refresh_margin": "upload_lifetime",
}

ProviderApi = Literal[WireApi, "opencode_go", "auto"]
HookEvent = Literal[
    "SessionStart",
    "UserPromptSubmit",
    "PreToolUse",
    "PostToolUse",
    "Notification",
    "Stop",
    "SubagentStop",
    "PreCompact",
    "SessionEnd",
]
Port = Annotated[int, Meta(ge=0, le=65535)]
Dollars = Annotated[float, Meta(ge=0, le=1e6)]

_KEY_FIELDS = ("api_key", "apikey", "key", "token", "secret")


def variables_in(value: str) -> list[str]:
    return [name for name, _ in re.findall(_EXPANSION, value)] if "$" in value else []


def secret_variables_in(value: str) -> list[str]:
    """Any variable can hold a secret, except those that every shell sets and commands rely on."""
    return [name for name in variables_in(value) if name not in _NEVER_SECRET]


def expand_variables(value: str, owner: str, environment: Mapping[str, str] = os.environ) -> str:
    """`value` with `${VAR}` and `${VAR:-default}` filled in. `owner` names the setting, for the error."""

    def fill(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if (content := environment.get(name, "").strip() or default) is None:
            raise TohError("MISSING_CREDENTIAL", f"{owner} needs {name}, which is not set.", f"Set {name}.")
        return content

    return re.sub(_EXPANSION, fill, value)


def looks_like_key(text: str) -> bool:
    """Whether `text`, apart from the names of its variables, holds something in the shape of a key."""
    return re.search(_KEY_SHAPE, re.sub(_EXPANSION, r" \2 ", text)) is not None


def is_literal_key(name: str, value: str) -> bool:
    """Whether the header or variable `name` is given a secret itself, not a reference to one."""
    if looks_like_key(value):
        return True
    if not value or variables_in(value):
        return any(is_literal_key(name, default) for _, default in re.findall(_EXPANSION, value))
    is_long_key = name.lower().endswith("key") and len(value) >= _MIN_KEY_LENGTH
    return is_long_key or re.search(_SECRET_NAME, name) is not None


class SettingsTable(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Unknown keys are refused, because a mistyped one would otherwise be ignored in silence."""


class ChatSettings(SettingsTable, frozen=True):
    theme: str = "auto"
    mouse: bool = True
    titles: bool = True  # Whether one small request names each new session.
    bell: bool = True  # Whether to ring when toh needs the user and the terminal lacks the focus.
    notifications: bool = True  # Whether the terminal is then asked for a desktop notification too.


class ImageSettings(SettingsTable, frozen=True):
    """A field left as None follows the vendor's own limit."""

    # One image
    pixel_budget: Count | None = None
    detail: Literal["auto", "low"] | None = None
    max_side: Count | None = None
    max_bytes: Annotated[int, Meta(ge=1024)] | None = None
    webp: bool | None = None
    # One request
    max_images: Count | None = None
    count_step: Count | None = None
    max_request_bytes: Count | None = None
    request_bytes_step: Count | None = None
    max_inline_bytes: Count | None = None
    inline_bytes_step: Count | None = None
    # The Files API
    upload_timeout: Annotated[float, Meta(gt=0, le=_DAY)] | None = None
    upload_lifetime: Annotated[int, Meta(ge=_HOUR, le=30 * _DAY)] | None = None
    refresh_margin: Annotated[int, Meta(ge=0)] | None = None
    cleanup_batch: Annotated[int, Meta(gt=0, le=1000)] | None = None

    def __post_init__(self) -> None:
        for name, bound_name in BOUNDS.items():
            value, bound = getattr(self, name), getattr(self, bound_name)
            if value and bound and not within_bound(name, value, bound):
                raise ValueError(f"`{name}` ({value}) is too large for `{bound_name}` ({bound})")


def within_bound(name: str, value: int, bound: int) -> bool:
    """A step may equal its limit, but a margin as long as the lifetime would repeat every upload at once."""
    return value < bound if name == "refresh_margin" else value <= bound


class RetrySettings(SettingsTable, frozen=True):
    mode: Literal["normal", "always"] = "normal"
    max_retries: Annotated[int, Meta(ge=0)] = 5
    initial_delay: Annotated[float, Meta(ge=0)] = 0.5
    max_delay: Annotated[float, Meta(ge=0)] = 10.0
    jitter: Annotated[float, Meta(ge=0, le=1)] = 0.1


class PriceSettings(SettingsTable, frozen=True):
    """US dollars for a million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class ModelOverride(SettingsTable, frozen=True):
    """The user's settings for one model."""

    context_window: Count | None = None
    max_tokens: Count | None = None
    thinking_levels: tuple[ThinkingLevel, ...] | None = None
    default_thinking: Thinking | None = None
    images: bool | None = None
    documents: bool | None = None
    web_search: bool | Literal["hosted", "tools"] | None = None
    subagents: bool = False
    hidden: bool = False
    api: WireApi | None = None
    developer_role: bool = False
    tool_set: ToolSet | None = None
    price: PriceSettings | None = None
    image_limits: ImageSettings | None = None


class ProviderSettings(SettingsTable, frozen=True):
    name: str | None = None
    vendor: str | None = None
    base_url: str | None = None
    api: ProviderApi | None = None
    auth: AuthKind | None = None
    key_env: str | None = None
    oauth_url: str | None = None  # The authorisation server.
    oauth_client_id: str | None = None
    oauth_port: Port = 0  # For the browser's return; 0 is any free port.
    headers: dict[str, str] = field(default_factory=dict)
    enabled: bool = True
    idle_timeout: Seconds = 300.0
    retry: RetrySettings = RetrySettings()
    thinking: Literal["enabled", "disabled"] = "enabled"  # "disabled" allows only the level `off`.
    image_limits: ImageSettings | None = None
    models: dict[str, ModelOverride] = field(default_factory=dict)
    api_key: Any = None  # Declared only so that its refusal can say where a key belongs.

    def __post_init__(self) -> None:
        # Any of these values can be a pasted key, so no message shows one.
        if self.api_key is not None:
            raise ValueError(f"{KEY_IN_SETTINGS}: store it, or use key_env instead of api_key")
        if self.key_env is not None and not _is_variable_name(self.key_env):
            raise ValueError("key_env takes the name of an environment variable, not a key")
        client_id = self.oauth_client_id
        if client_id is not None and (looks_like_key(client_id) or not re.fullmatch(r"[\w.-]+", client_id)):
            raise ValueError("oauth_client_id takes the public id of an OAuth app, not a token or a secret")
        for name, value in self.headers.items():
            check_header(name, value)
        if not all(model.strip() for model in self.models):
            raise ValueError("A model id cannot be empty")
        defaults = {override.default_thinking for override in self.models.values()}
        if self.thinking == "disabled" and defaults - {None, "off"}:
            raise ValueError('With thinking = "disabled", default_thinking can only be "off"')


def check_header(name: str, value: str) -> None:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError("A header's name can hold only letters, digits and hyphens")
    if not (value.isascii() and value.isprintable()):
        raise ValueError(f"The header {name} can hold only printable ASCII")
    if is_literal_key(name, value):
        raise ValueError(f"The header {name} holds a key: put it in a variable and write ${{VARIABLE}}")


def _is_variable_name(text: str) -> bool:
    looks_random = re.fullmatch(r"(?=.*[a-z])(?=.*\d)[^_]{24,}", text)  # As Azure's and Mistral's keys do.
    return bool(re.fullmatch(VARIABLE_NAME, text)) and not (looks_random or looks_like_key(text))


class HookSettings(SettingsTable, frozen=True):
    command: str
    matcher: str = ""
    timeout: Seconds | None = None

    def __post_init__(self) -> None:
        if not self.command or "\0" in self.command:
            raise ValueError("A hook's command cannot be empty, or hold a null character")
        try:
            re.compile(matcher_pattern(self.matcher))
        except re.error as error:
            raise ValueError(f"The matcher is not a regular expression: {error}") from None


def matcher_pattern(matcher: str) -> str:
    """A hook's matcher as a regular expression. It is one already, unless it lists exact names."""
    if matcher.strip() in ("", "*"):
        return ""
    names = "|".join(re.findall(r"[\w-]+", matcher))
    return f"^({names})$" if re.fullmatch(r"[\w ,|-]+", matcher) else matcher


class McpSettings(SettingsTable, frozen=True):
    """A program that toh starts (`command`), or an HTTP endpoint (`url`)."""

    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    url: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    enabled: bool = True
    startup_timeout: Seconds = 10.0
    timeout: Seconds = 120.0  # For one call.
    transport: Literal["stdio", "http", "sse"] | None = None  # Without it, a url is tried as both.
    cwd: str | None = None
    tools: tuple[str, ...] | None = None  # Offers only these tools, by the server's names or wildcards.
    disabled_tools: tuple[str, ...] = ()
    oauth_client_id: str | None = None  # For a server that does not register clients by itself.
    oauth_port: Port = 0

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("An MCP server needs either a command or a url")
        if self.url and not self.url.startswith(("http://", "https://", "${")):
            raise ValueError("An MCP server's url starts with http:// or https://")
        if self.url and (self.args or self.env or self.cwd or self.transport == "stdio"):
            raise ValueError("args, env, cwd and the stdio transport go with a command; a url takes headers")
        if self.command and (self.headers or self.oauth_client_id or self.transport in ("http", "sse")):
            raise ValueError("headers, OAuth and the HTTP transports go with a url; a command takes env")
        self._refuse_literal_keys()

    def keys(self) -> Iterator[str]:
        """The secrets that the server is given. A variable such as `${HOME}` is not one."""
        for name, value in self._named_values():
            if is_literal_key(name, value):
                literal = re.sub(_EXPANSION, r"\2", value)
                shaped = [found[0] for found in re.finditer(_KEY_SHAPE, literal)]
                yield from (key.split()[-1] for key in shaped or [literal] if key.strip())
            for variable in variables_in(value):
                content = os.environ.get(variable, "").strip()
                is_named_as_key = is_literal_key(name, content) or is_literal_key(variable, content)
                if is_named_as_key or re.fullmatch(r"[\w+=.:-]{16,}", content):
                    yield content

    def _named_values(self) -> list[tuple[str, str]]:
        arguments = (("An argument", argument) for argument in self.args)
        return [*self.env.items(), *self.headers.items(), *_secrets_in_url(self.url or ""), *arguments]

    def _refuse_literal_keys(self) -> None:
        for name, value in self._named_values():
            if is_literal_key(name, value):
                raise ValueError(f"{name} holds a key. Put it in a variable, and write ${{VARIABLE}} here")


class SuppliedMcpSettings(McpSettings, frozen=True):
    """A server from an editor or another agent's file. toh never stores it, so it may hold keys."""

    def _refuse_literal_keys(self) -> None:
        pass


def _secrets_in_url(url: str) -> list[tuple[str, str]]:
    """The parts of a URL that could be a key, each with a name for `is_literal_key` to judge it by."""
    parts = urlsplit(url)
    return [("The url's password", parts.password or ""), *parse_qsl(parts.query), ("The url", url)]


class Settings(SettingsTable, frozen=True):
    version: Literal[1] = 1
    model: str | None = None
    fallback_model: str | tuple[str, ...] = ()
    mode: Mode = "ask"
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()  # Not merged: each file's rules apply separately (`project.deny_rules`).
    other_agents: bool = True  # Whether the files of Claude Code and codex are read.
    check: str = ""
    check_timeout: Annotated[float, Meta(gt=0, le=_HOUR)] = 600.0
    chat: ChatSettings = ChatSettings()
    providers: dict[str, ProviderSettings] = field(default_factory=dict)
    mcp: dict[str, McpSettings] = field(default_factory=dict)
    hooks: dict[HookEvent, tuple[HookSettings, ...]] = field(default_factory=dict)

    @property
    def fallback_models(self) -> tuple[str, ...]:
        return (self.fallback_model,) if isinstance(self.fallback_model, str) else self.fallback_model


def load_settings(path: Path | None = None) -> Settings:
    """The settings of one file, by default the user's."""
    path = path or paths.settings_file()
    return parse_settings(read_settings_text(path), path)


@lru_cache(maxsize=4)  # The file is read again for every request, and seldom changes.
def parse_settings(text: str, path: Path) -> Settings:
    if not text:
        return Settings()
    table = parse_table(text, path)
    try:
        return msgspec.convert(table, Settings)
    except msgspec.ValidationError:
        if isinstance(version := table.get("version"), int) and version > 1:
            raise TohError("CONFIG", f"{path} was written for a newer toh.", "Upgrade toh.") from None
        problem = describe_invalid_setting(table, Settings) or ""
        hint = Hint("", "Store the key with {}.", login_command()) if KEY_IN_SETTINGS in problem else None
        raise TohError("CONFIG", f"{path}: {problem}", hint) from None


def parse_table(text: str, path: Path) -> Json:
    """The settings as they are written, without the defaults."""
    import tomllib

    try:
        return tomllib.loads(text + "\n")  # The newline gives a mistake on the last line a line number.
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TohError("CONFIG", f"{path} is not valid TOML: {syntax_problem(error, text)}.") from None


def overlay(below: Json, above: Json) -> Json:
    """Merge `above` into `below`, recursing into tables. None removes a key."""
    tables = {key: overlay(below.get(key, {}), new) for key, new in above.items() if isinstance(new, dict)}
    return {key: value for key, value in (below | above | tables).items() if value is not None}


def read_settings_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except OSError as error:
        hint = "Make it a file that you can read."
        raise TohError("CONFIG", f"Cannot read {path}: {error.strerror}.", hint) from error
    except UnicodeDecodeError as error:
        raise TohError("CONFIG", f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error


def describe_invalid_setting(value: Any, expected: Any, name: str = "") -> str | None:
    """Which setting is wrong, and what it takes. It never repeats the value, which could be a pasted key."""
    try:
        msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        return (
            _first_mistake(value, expected, name)
            or f"{name or 'the file'}: {_describe_expected(expected, error)}"
        )
    return None


def _first_mistake(value: Any, expected: Any, name: str) -> str | None:
    """The first mistake among a table's keys."""
    if isinstance(value, list) and get_origin(expected) is tuple:
        return next(filter(None, (_first_mistake(each, get_args(expected)[0], name) for each in value)), None)
    for table in _alternatives(expected) if isinstance(value, dict) else ():
        if get_origin(table) is dict:
            fields = dict.fromkeys(_choices(get_args(table)[0]) or value, get_args(table)[1])
        elif isinstance(table, type) and issubclass(table, msgspec.Struct):
            fields = {field.encode_name: field.type for field in msgspec.structs.fields(table)}
        else:
            continue
        for key, item in value.items():
            place = f"{name}.{key}" if name else key
            if key not in fields:
                return f"{place}: {_describe_unknown(key, list(fields))}"
            if mistake := describe_invalid_setting(item, fields[key], place):
                return mistake
    return None


def _describe_unknown(key: str, known: list[str]) -> str:
    from difflib import get_close_matches

    if key.lower() in _KEY_FIELDS:
        return f"{KEY_IN_SETTINGS}: store it, or name its variable in key_env"
    if guesses := get_close_matches(key, known, n=1):
        return f"no such setting; did you mean {guesses[0]}?"
    return f"no such setting here ({', '.join(known)})"


def _describe_expected(expected: Any, error: msgspec.ValidationError) -> str:
    if not str(error).startswith("Invalid enum value"):
        return str(error).rstrip(".")
    return f"expected one of {', '.join(map(str, _choices(expected)))}"


def _choices(expected: Any) -> list[Any]:
    if get_origin(expected) is Literal:
        return list(get_args(expected))
    return [choice for inner in get_args(expected) for choice in _choices(inner)]


def _alternatives(expected: Any) -> tuple[Any, ...]:
    return get_args(expected) if get_origin(expected) in (Union, UnionType) else (expected,)
