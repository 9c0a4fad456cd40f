"""What toh knows about vendors beyond the catalog. A field left empty here comes from the catalog."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from toh_cli.core.options import AuthKind, Thinking, ThinkingLevel, WireApi
from toh_cli.providers.catalog import Catalog, Vendor
from toh_cli.providers.route import KEY_HEADERS, LocalServer, WebSearch


class Preset(Struct, frozen=True, kw_only=True):
    name: str = ""
    base_url: str = ""
    url_variable: str = ""  # A variable that overrides `base_url`. The key is then sent to its URL.
    api: WireApi | None = None
    auth: AuthKind | None = None
    key_variables: tuple[str, ...] = ()
    dialect: str = "generic"
    same_account_as: str = ""  # The preset whose catalog entry and stored key this one shares.
    default_model: str = ""
    server: LocalServer | None = None  # Set for a server that users run themselves; its key is optional.
    public_model_list: bool = False  # Then listing the models proves nothing about a key.
    routes: dict[str, tuple[WireApi, WebSearch]] = field(default_factory=dict)
    max_tokens: int | None = None
    thinking_levels: tuple[ThinkingLevel, ...] = ()  # For a model that the catalog lacks.
    default_thinking: Thinking = "omit"
    search_fee: float = 0.0  # US dollars for each search that the vendor hosts.
    sign_in: Literal["openrouter", "chatgpt", "copilot"] | None = None
    oauth_url: str = ""
    why_no_sign_in: str = ""  # For a vendor whose subscribers would expect one.
    plan_for: str = ""  # The vendor whose models this plan serves, for a subscription and no price.
    api_paths: dict[WireApi, str] = field(default_factory=dict)  # Below the base URL.
    balance_path: str = ""  # Below the base URL: where the account's balance can be read.
    files_api: bool = False  # Whether images are uploaded once, and then sent by id.
    web_tools: bool = False  # Whether it has the endpoints behind `web_search` and `web_fetch`.
    doubles_at_peak: bool = False  # Whether its prices double in the peak hours.
    harness_headers: bool = False  # Whether requests to the vendor itself name the installation and session.


_DEEPSEEK = Preset(
    base_url="https://api.deepseek.com",
    url_variable="DEEPSEEK_BASE_URL",
    api="chat_completions",
    dialect="deepseek",
    default_model="deepseek-flash",
    max_tokens=256_000,
    thinking_levels=("off", "low", "high", "max"),
    default_thinking="high",
    balance_path="/user/balance",
    files_api=True,
    web_tools=True,
    doubles_at_peak=True,
    harness_headers=True,
)
_ZAI = Preset(dialect="zai", key_variables=("ZAI_API_KEY", "ZHIPU_API_KEY"))
_ALIBABA = Preset(dialect="qwen", default_model="qwen3.8-max")  # Its newest is often a speech model.
_KIMI_PLAN = Preset(dialect="moonshot", default_model="kimi-for-coding")  # Every tier includes this model.

# Vendors that differ from their catalog entry only in their dialect.
_DIALECTS = {
    "affinity": ("baseten",),
    "cloudflare": ("cloudflare-workers-ai",),
    "fireworks": ("fireworks-ai",),
    "meta": ("meta",),
    "ollama": ("ollama-cloud",),
    "zai": ("zhipuai", "zhipuai-coding-plan"),
    "qwen": ("alibaba-coding-plan", "alibaba-coding-plan-cn", "alibaba-token-plan", "alibaba-token-plan-cn"),
    "siliconflow": ("siliconflow", "siliconflow-cn"),
    "moonshot": ("moonshotai", "moonshotai-cn"),
    "xiaomi": ("xiaomi", "xiaomi-token-plan-cn", "xiaomi-token-plan-sgp", "xiaomi-token-plan-ams"),
}


def _chat(base_url: str, dialect: str = "generic", *key_variables: str, name: str = "") -> Preset:
    return Preset(
        name=name, base_url=base_url, api="chat_completions", dialect=dialect, key_variables=key_variables
    )


def _local(name: str, port: int, server: LocalServer, dialect: str, *key_variables: str) -> Preset:
    return replace(_chat(f"http://localhost:{port}/v1", dialect, *key_variables, name=name), server=server)


PRESETS: dict[str, Preset] = {
    "deepseek": replace(
        _DEEPSEEK,
        routes={
            "deepseek-v4-pro": ("responses", "hosted"),
            # Flash accepts the hosted search tool and then never searches.
            "deepseek-flash": ("responses", "tools"),
            "deepseek-v4-flash": ("responses", "tools"),
        },
    ),
    "deepseek-official": replace(_DEEPSEEK, name="DeepSeek (Chat Completions)", same_account_as="deepseek"),
    "anthropic": Preset(
        base_url="https://api.anthropic.com/v1",
        dialect="anthropic",
        default_model="claude-sonnet-5-5",
        search_fee=0.01,
        why_no_sign_in="Anthropic allows a Claude plan to be used only in its own apps, so toh has no "
        "sign-in for it. Claude works with an API key, and through Amazon Bedrock and OpenRouter.",
    ),
    "openai": Preset(
        base_url="https://api.openai.com/v1", dialect="openai", default_model="gpt-6.1-sol", search_fee=0.01
    ),
    "chatgpt": Preset(
        name="ChatGPT plan",
        base_url="https://api.openai.com/v1",
        api="responses",
        auth="oauth",
        dialect="chatgpt",
        default_model="gpt-6.1-sol",
        sign_in="chatgpt",
        oauth_url="https://auth.openai.com",
        plan_for="openai",
    ),
    "github-copilot": Preset(
        dialect="copilot",
        sign_in="copilot",
        oauth_url="https://github.com",
        api_paths={"anthropic_messages": "/v1"},
    ),
    "google": Preset(
        base_url="https://generativelanguage.googleapis.com/v1beta",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
        default_model="gemini-3.8-flash",
    ),
    "openrouter": Preset(
        dialect="openrouter",
        default_model="deepseek/deepseek-v4.1-flash",
        public_model_list=True,
        sign_in="openrouter",
        oauth_url="https://openrouter.ai",
    ),
    "amazon-bedrock": Preset(
        base_url="https://bedrock-runtime.${AWS_REGION}.amazonaws.com",
        auth="aws_sdk_default",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        default_model="global.anthropic.claude-sonnet-5-5",  # Without a profile's prefix, it is refused.
    ),
    "azure": Preset(
        base_url="https://${AZURE_RESOURCE_NAME}.openai.azure.com/openai/v1",
        auth="azure_api_key",
        key_variables=("AZURE_API_KEY", "AZURE_OPENAI_API_KEY"),
        dialect="azure",
    ),
    "xai": Preset(
        base_url="https://api.x.ai/v1",
        api="responses",
        dialect="xai",
        why_no_sign_in="xAI registers no new apps for sign-in, and toh does not pose as another. "
        "Grok works with an API key.",
    ),
    "mistral": _chat("https://api.mistral.ai/v1", "mistral"),
    "groq": _chat("https://api.groq.com/openai/v1", "groq"),
    "togetherai": _chat("https://api.together.ai/v1", "together"),
    "cerebras": _chat("https://api.cerebras.ai/v1", "cerebras"),
    "cohere": _chat("https://api.cohere.ai/compatibility/v1", "generic", "COHERE_API_KEY", "CO_API_KEY"),
    "baichuan": _chat("https://api.baichuan-ai.com/v1", "generic", "BAICHUAN_API_KEY", name="Baichuan"),
    "yi": _chat("https://api.lingyiwanwu.com/v1", "generic", "YI_API_KEY", name="01.AI"),
    "kimi-code-plan-global": _KIMI_PLAN,
    "kimi-code-plan-cn": _KIMI_PLAN,
    "kimi-for-coding": replace(_KIMI_PLAN, name="Kimi Code", same_account_as="kimi-code-plan-cn"),
    "alibaba": _ALIBABA,
    "alibaba-cn": _ALIBABA,
    "zai": _ZAI,
    "zai-coding-plan": _ZAI,
    "nvidia": Preset(dialect="nvidia", public_model_list=True),
    "opencode": Preset(dialect="opencode", public_model_list=True),
    "opencode-go": Preset(dialect="opencode", public_model_list=True),
    **{vendor: Preset(dialect=dialect) for dialect, vendors in _DIALECTS.items() for vendor in vendors},
    "ollama": replace(_local("Ollama", 11434, "ollama", "ollama"), auth="none"),
    "lmstudio": Preset(name="LM Studio", server="lmstudio", dialect="local"),
    "llama.cpp": _local("llama.cpp", 8080, "llama.cpp", "self_hosted", "LLAMA_API_KEY"),
    "vllm": _local("vLLM", 8000, "other", "self_hosted", "VLLM_API_KEY"),
    "tgi": _local("Text Generation Inference", 8080, "other", "local"),
    "localai": _local("LocalAI", 8080, "other", "local"),
    "litellm": _local("LiteLLM", 4000, "other", "generic", "LITELLM_API_KEY"),
}

# The variables that choose a provider when no model is set, in order.
FIRST_RUN = {
    "DEEPSEEK_API_KEY": "deepseek",
    "ANTHROPIC_API_KEY": "anthropic",
    "OPENAI_API_KEY": "openai",
    "GEMINI_API_KEY": "google",
    "OPENROUTER_API_KEY": "openrouter",
}

# What gateways and other programs call a vendor.
VENDOR_ALIASES = {
    "bedrock": "amazon-bedrock",
    "copilot": "github-copilot",
    "deepseek-ai": "deepseek",
    "fireworks": "fireworks-ai",
    "gemini": "google",
    "kimi-coding": "kimi-for-coding",
    "llamacpp": "llama.cpp",
    "minimaxai": "minimax",
    "mistralai": "mistral",
    "moonshot": "moonshotai",
    "perplexity": "perplexity-agent",
    "qwen": "alibaba",
    "together": "togetherai",
    "x-ai": "xai",
    "z-ai": "zai",
    "zai-org": "zai",
    "zhipu": "zhipuai",
}

_NO_PRESET = Preset()
_NO_VENDOR = Vendor("")


def preset_for(key: str, catalog: Catalog) -> Preset | None:
    """The preset of that name with the catalog's data filled in. Each has a URL and a wire API."""
    preset = PRESETS.get(key, _NO_PRESET)
    vendor = catalog.vendors.get(preset.same_account_as or key, _NO_VENDOR)
    base_url, api = preset.base_url or vendor.base_url, preset.api or vendor.api
    if not (base_url and api):
        return None
    return replace(
        preset,
        name=preset.name or vendor.name,
        base_url=base_url,
        api=api,
        auth=preset.auth or ("api_key" if api in KEY_HEADERS else "bearer"),
        key_variables=preset.key_variables or vendor.key_variables,
    )


@lru_cache(maxsize=1)
def all_presets(catalog: Catalog) -> Mapping[str, Preset]:
    """The vendors named above first, then the rest of the catalog."""
    return {key: preset for key in {**PRESETS, **catalog.vendors} if (preset := preset_for(key, catalog))}
