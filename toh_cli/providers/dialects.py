"""How vendors that share a wire API differ. The defaults make the request that most endpoints accept."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from toh_cli.core.messages import Json

ANTHROPIC_VERSION = {"anthropic-version": "2023-06-01"}  # A header of every request in Anthropic's format.


class Dialect(Struct, frozen=True, kw_only=True):
    # Chat Completions
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    thinking_on: Json = field(default_factory=dict)  # The fields that switch thinking on.
    thinking_off: Json = field(default_factory=dict)  # The fields for off. Default: the effort `none`.
    # When a level is also sent as an effort. "listed": only if the catalog gives the model efforts.
    # "unless_denied": unless the catalog gives the model only other controls.
    effort: Literal["listed", "unless_denied", "always", "never"] = "unless_denied"
    effort_alone: bool = False  # An effort is sent without `thinking_on`.
    thinks_when_asked: bool = False  # Without `thinking_on`, a model may not reason or keep its reasoning.
    any_model_takes_off: bool = False  # The level `off` is safe even for an unknown model.
    nests_effort: bool = False  # `reasoning.effort` in place of `reasoning_effort`.
    reasoning_field: str = ""  # The field to send reasoning back in. By default, the one it came in.
    needs_reasoning: bool = False  # Every assistant message must carry reasoning, even if empty.
    with_tools: Json = field(default_factory=dict)  # Fields that go with a tool list.
    asks_for_usage: bool = True
    needs_done: bool = False  # A finish reason alone does not end the stream.
    overflows_silently: bool = False  # An empty 400 means that the window is full.
    short_call_ids: bool = False  # Exactly nine letters and digits.
    alternates_roles: bool = False  # Its chat templates may want the user and the assistant to take turns.
    marks_claude_cache: bool = False
    json_mode_only: bool = False  # The vendor can be asked for JSON, but not for a schema.

    # Responses
    stores_replies: bool = True  # The vendor keeps replies unless told not to, and encrypts reasoning.
    folds_steps: bool = False  # A step is read as one message, so all calls must follow the text.
    takes_max_tokens: bool = True
    tool_namespace: str = ""
    lists_sources: bool = False  # A hosted search names its sources only when asked to.

    # Several wire APIs
    takes_cache_key: bool = False
    session_header: str = ""  # Routes a session's requests to the server that has its cache.
    headers: dict[str, str] = field(default_factory=dict)
    needs_types: bool = False  # Each value in a tool's schema must have a type.
    schema_with_tools: bool = False  # A model can still call tools while it is held to a schema.
    takes_betas: bool = False  # Anthropic's `anthropic-beta` features.
    root_path: str = ""  # Added to a base URL that names only the host.


_THINKING_TYPE = Dialect(
    thinking_on={"thinking": {"type": "enabled"}},
    thinking_off={"thinking": {"type": "disabled"}},
    effort="listed",
)
_ENABLE_THINKING = Dialect(
    thinking_on={"enable_thinking": True},
    thinking_off={"enable_thinking": False},
    thinks_when_asked=True,
    effort="listed",
)
_COMPLETION_TOKENS = Dialect(max_tokens_field="max_completion_tokens")
_AFFINITY = Dialect(session_header="x-session-affinity")
_TEMPLATE_OFF = {"chat_template_kwargs": {"enable_thinking": False}}
_OPENAI = replace(_COMPLETION_TOKENS, takes_cache_key=True, schema_with_tools=True, lists_sources=True)

DIALECTS: dict[str, Dialect] = {
    "generic": Dialect(),
    "affinity": _AFFINITY,
    "anthropic": Dialect(takes_betas=True, schema_with_tools=True, root_path="/v1"),
    "azure": replace(_OPENAI, root_path="/openai/v1"),
    "cerebras": replace(
        _COMPLETION_TOKENS, reasoning_field="reasoning", overflows_silently=True, takes_cache_key=True
    ),
    "chatgpt": replace(_OPENAI, takes_max_tokens=False, tool_namespace="toh"),
    "cloudflare": replace(_AFFINITY, thinking_off=_TEMPLATE_OFF),  # Only some models take the effort `none`.
    "copilot": _COMPLETION_TOKENS,
    "deepseek": replace(
        _THINKING_TYPE,
        effort="always",
        reasoning_field="reasoning_content",
        needs_reasoning=True,
        needs_done=True,
        json_mode_only=True,
        stores_replies=False,
        folds_steps=True,
        schema_with_tools=True,
    ),
    "fireworks": replace(_AFFINITY, any_model_takes_off=True),
    "groq": replace(_COMPLETION_TOKENS, reasoning_field="reasoning"),
    "local": Dialect(alternates_roles=True),
    "meta": Dialect(takes_cache_key=True),
    "mistral": Dialect(
        asks_for_usage=False,
        short_call_ids=True,
        alternates_roles=True,
        takes_cache_key=True,
        session_header="x-affinity",
    ),
    "moonshot": replace(
        _THINKING_TYPE,
        effort_alone=True,
        reasoning_field="reasoning_content",
        needs_reasoning=True,
        needs_types=True,
        takes_cache_key=True,
    ),
    "nvidia": Dialect(
        effort="never",
        thinking_off=_TEMPLATE_OFF,
        headers={"nvcf-poll-seconds": "3600"},  # Else a queued request is answered with 202.
    ),
    "ollama": Dialect(any_model_takes_off=True, alternates_roles=True),
    "openai": _OPENAI,
    "opencode": Dialect(reasoning_field="reasoning_content"),
    "openrouter": replace(
        _COMPLETION_TOKENS,
        thinking_off={"reasoning": {"effort": "none"}},
        effort="always",
        nests_effort=True,
        marks_claude_cache=True,
        session_header="x-session-id",
    ),
    "qwen": replace(_ENABLE_THINKING, max_tokens_field="max_completion_tokens"),
    "self_hosted": Dialect(
        thinking_on={"chat_template_kwargs": {"enable_thinking": True, "preserve_thinking": True}},
        thinking_off=_TEMPLATE_OFF,
        any_model_takes_off=True,
        alternates_roles=True,
    ),
    "siliconflow": _ENABLE_THINKING,
    "together": Dialect(
        thinking_on={"reasoning": {"enabled": True}},
        thinking_off={"reasoning": {"enabled": False}},
        thinks_when_asked=True,
        effort="listed",
    ),
    "xai": Dialect(takes_cache_key=True, needs_types=True),
    "xiaomi": replace(
        _THINKING_TYPE,
        thinks_when_asked=True,
        max_tokens_field="max_completion_tokens",
        effort="never",
        reasoning_field="reasoning_content",
        needs_reasoning=True,
    ),
    "zai": replace(
        _THINKING_TYPE,
        thinking_on={"thinking": {"type": "enabled", "clear_thinking": False}},
        thinks_when_asked=True,
        with_tools={"tool_stream": True},
    ),
}
