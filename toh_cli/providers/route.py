"""Everything that one request needs to know about where it goes, and what it costs."""

import time
from typing import Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from toh_cli.config.settings import ImageSettings, RetrySettings
from toh_cli.core.messages import AssistantMessage, Origin, Search, Usage
from toh_cli.core.options import AuthKind, Thinking, ThinkingLevel, ToolSet, WireApi
from toh_cli.core.secrets import Secret
from toh_cli.providers.dialects import DIALECTS, Dialect

GUESSED_WINDOW = 128_000

Control = Literal["toggle", "effort", "budget"]
BUDGET_LEVELS: tuple[ThinkingLevel, ...] = ("minimal", "low", "medium", "high")  # Each stands for a budget.

# "hosted": the provider searches during its reply. "tools": the model calls `web_search` and `web_fetch`.
WebSearch = Literal["off", "hosted", "tools"]
LocalServer = Literal["ollama", "lmstudio", "llama.cpp", "other"]
Identity = Literal["harness", "opencode", "copilot"]


# The formats with a key header of their own, which `auth = "api_key"` uses. The others take a bearer token.
KEY_HEADERS: dict[WireApi, str] = {
    "anthropic_messages": "x-api-key",
    "google_generative_ai": "x-goog-api-key",
}

_MAX_DEFAULT_OUTPUT = 131_072  # The catalog gives some models their whole context window.

# DeepSeek's peak, Monday to Friday, in UTC.
_PEAK_HOURS = (*range(1, 4), *range(6, 10))


class Price(Struct, frozen=True, omit_defaults=True):
    """US dollars for a million tokens. A missing cache price is the input price."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    reasoning: float | None = None  # Where it differs from the output price.
    tiers: tuple[tuple[int, "Price"], ...] = ()  # Ascending: the price for a prompt above that size.
    doubles_at_peak: bool = False


class Model(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The catalog's data, overridden by what the endpoint lists and then by the user's model settings."""

    id: str
    name: str
    source: Literal["bundled", "discovered", "user"] = "user"
    context_window: int = GUESSED_WINDOW
    window_is_guess: bool = True
    max_input_tokens: int | None = None  # Where a prompt may not take up the whole window.
    max_output_tokens: int | None = None  # The model's maximum, not what toh asks for.
    tools: bool = True
    images: bool = False
    documents: bool = False
    structured_output: bool = False
    reasoning: bool = False  # A model can reason and still offer no levels.
    thinking_levels: tuple[ThinkingLevel, ...] = ()
    default_thinking: Thinking = "omit"
    # The controls that the catalog lists; each transport maps a level onto them.
    thinking_controls: tuple[Control, ...] = ()
    thinking_budget: tuple[int | None, int | None] = (None, None)  # The least and the most tokens.
    family: str = ""
    reasoning_field: str = ""  # The message field in which the model wants its reasoning back.
    price: Price | None = None
    deprecated: bool = False
    hidden: bool = False
    subagents: bool = False
    released: str = ""
    guessed_from: str = ""  # For a model that the catalog lacks: the sibling whose data it has.
    # Set if the vendor serves this model in a different format, or at a different URL, from its others.
    api: WireApi | None = None
    base_url: str = ""

    @property
    def prompt_window(self) -> int:
        """The most tokens that a request may hold."""
        return min(self.context_window, self.max_input_tokens or self.context_window)

    def is_family(self, *names: str) -> bool:
        return any(name in f"{self.family} {self.id}".lower() for name in names)


class KeySource(Struct, frozen=True, kw_only=True):
    """Where a provider's key is looked for: the variables in order, then the store."""

    variables: tuple[str, ...] = ()
    stored_as: str = ""
    origin: str | None = None  # The origin that a stored key must be for. None accepts any.
    issuer: str | None = None  # For a provider that signs in: the server that its token must come from.
    optional: bool = False
    given: Secret | None = None  # A key to try before it is stored.


class Route(Struct, frozen=True, kw_only=True):
    """A provider and a model, resolved from the settings. It holds no secret but a key that is on trial."""

    provider: str
    vendor: str
    model: Model
    api: WireApi
    base_url: str  # Without a trailing slash.
    auth: AuthKind = "bearer"
    dialect: str = "generic"  # A name in `providers.dialects.DIALECTS`.
    headers: dict[str, str] = field(default_factory=dict)  # The user's own, with `${VAR}` unexpanded.
    idle_timeout: float = 300.0
    retry: RetrySettings = RetrySettings()
    max_tokens: int | None = None  # The max output tokens, before they are fitted to the context window.
    shows_reasoning: bool = True  # False where the settings say to send no thinking field.
    web_search: WebSearch = "off"
    search_fee: float = 0.0  # US dollars for each hosted search.
    price_is_stale: bool = False  # The price comes from an outdated catalog.
    developer_role: bool = False
    tool_set: ToolSet = "standard"
    files_api: bool = False  # Whether images go through DeepSeek's Files API.
    image_limits: tuple[ImageSettings, ...] = ()  # The provider's, then the model's.
    key: KeySource = KeySource()
    identity: Identity | None = None  # Whose session headers the requests carry.
    window_from: LocalServer | None = None  # The kind of server to ask for the real window.

    @property
    def reference(self) -> str:
        return f"{self.provider}/{self.model.id}"

    @property
    def origin(self) -> Origin:
        return Origin(self.provider, self.api, self.model.id)

    @property
    def default_max_tokens(self) -> int | None:
        """The limit when nobody chose one. Some vendors' own default is too low to write a file."""
        return self.model.max_output_tokens and min(self.model.max_output_tokens, _MAX_DEFAULT_OUTPUT)

    @property
    def quirks(self) -> Dialect:
        return DIALECTS[self.dialect]

    def with_window(self, tokens: int) -> Self:
        """With the context window that the endpoint itself has stated."""
        return replace(self, model=replace(self.model, context_window=tokens, window_is_guess=False))

    def is_family(self, *names: str) -> bool:
        return self.model.is_family(*names)


def cost_of(route: Route, usage: Usage, at: float | None = None, *, searches: int = 0) -> float | None:
    """US dollars, or None where no price is known. `at` is a Unix time, by default now.

    `searches` is the number of web searches that the provider ran itself.
    """
    base = route.model.price
    if base is None:
        return None
    price = next((tier for size, tier in reversed(base.tiers) if usage.prompt > size), base)
    per_million = (
        usage.input * price.input
        + usage.cache_read * (price.input if price.cache_read is None else price.cache_read)
        + usage.cache_write * (price.input if price.cache_write is None else price.cache_write)
        + (usage.output - usage.reasoning) * price.output
        + usage.reasoning * (price.reasoning or price.output)
    )
    now = time.gmtime(at)
    at_peak = base.doubles_at_peak and now.tm_wday < 5 and now.tm_hour in _PEAK_HOURS
    return per_million * (2 if at_peak else 1) / 1e6 + searches * route.search_fee


def searches_in(reply: AssistantMessage) -> int:
    """A part without a query only opens a page or lists citations, which costs nothing."""
    return sum(isinstance(part, Search) and bool(part.queries) for part in reply.content)
