"""One model call before it takes the shape of a wire API, and what the request builders share."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from itertools import zip_longest
from typing import Any, Literal

from msgspec import Struct, field

from toh_cli.core.messages import (
    AssistantMessage,
    AssistantPart,
    Image,
    Json,
    Message,
    Reasoning,
    Refusal,
    Text,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from toh_cli.core.options import Thinking
from toh_cli.core.text import is_visible
from toh_cli.providers.route import Route
from toh_cli.transports.history import HistoryCache
from toh_cli.transports.tool_schemas import tool_parameters

REASONING_PLACEHOLDER = "[reasoning not retained for this turn]"

# The models whose chat templates want the user and the assistant to take turns, whoever serves them.
_ALTERNATING_FAMILIES = ("mistral", "ministral", "magistral", "mixtral", "devstral", "codestral", "gemma")
# The keywords that every vendor's constrained decoding accepts.
_COMMON_KEYWORDS = {
    *("type", "enum", "anyOf", "description", "title"),
    *("properties", "required", "additionalProperties", "items"),
}


class Feature(StrEnum):
    """What a request can do without, apart from single fields. Session logs hold these values."""

    ANSWER_SCHEMA = "answer schema"
    TOOL_SCHEMA_DETAILS = "detailed tool schemas"
    DEFAULT_LIMIT = "default output limit"
    SHOWN_REASONING = "visible reasoning"
    BETAS = "beta features"
    REPEATED_ROLES = "repeated roles"


class RequestImage(Struct, frozen=True):
    """An image as it goes into a request: inline, or by the id of an upload."""

    media_type: str
    base64: str = ""
    file_id: str = ""

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


class Request(Struct, frozen=True, kw_only=True):
    messages: Sequence[Message]
    system: str = ""
    tools: Sequence[ToolSpec] = ()
    thinking: Thinking = "omit"
    shows_reasoning: bool = False  # With "omit": have the model reason visibly, at the vendor's own level.
    max_tokens: int | None = None
    is_default_limit: bool = False  # Nobody chose `max_tokens`, so the request can do without it.
    room: int | None = None  # The output tokens that fit in the window beside the input.
    schema: Json | None = None  # Asks for the vendor's structured output, where it has one.
    session_id: str | None = None
    history_cache: HistoryCache = field(default_factory=HistoryCache)
    purpose: Literal["turn", "compaction", "aside", "other"] = "turn"
    refused: frozenset[str] = frozenset()  # Parts to leave out: a `Feature`, a field's path or `FIELD=VALUE`.
    refusal: Refusal | None = None  # What earlier requests had refused. `send` applies it.
    on_refusal: Callable[[Refusal], None] | None = None  # `send` reports a change to `refusal` here.
    images: Mapping[str, RequestImage] = field(default_factory=dict)  # By `Image.id`; `send` fills it in.

    def user_content(self, message: UserMessage, encode: Callable[[str | RequestImage], Json]) -> list[Json]:
        """Neighbouring texts are joined, except image captions. No text is blank, as vendors refuse that."""
        content: list[str | RequestImage] = []
        for part, following in zip_longest(message.content, message.content[1:]):
            if isinstance(part, Image):
                content.append(self.images[part.id])
            elif content and isinstance(content[-1], str) and not isinstance(following, Image):
                content[-1] = f"{content[-1]}\n\n{part.text}"
            elif is_visible(part.text):
                content.append(part.text)
        return [encode(part) for part in content or ["(empty message)"]]

    def reasoning_filler(self, route: Route) -> str | None:
        """What stands in for a step's missing reasoning; None where a step can go without."""
        never_thinks = route.model.source == "bundled" and not route.model.reasoning
        if self.thinking == "off" or never_thinks:
            return None
        needed = route.quirks.needs_reasoning
        if needed and route.api == "chat_completions":
            return ""
        # These models need reasoning even behind a gateway, and some gateways drop an empty string.
        asks_for_it = route.model.reasoning_field and route.is_family("kimi", "mimo")
        return REASONING_PLACEHOLDER if needed or asks_for_it or route.is_family("deepseek") else None

    def uses_hosted_search(self, route: Route) -> bool:
        return route.web_search == "hosted" and self.purpose in ("turn", "compaction", "aside")

    def native_schema(self, route: Route, *, with_tools: bool = False) -> Json | None:
        """The schema to send, if any. `with_tools` says that the model can call tools while held to one."""
        dialect = route.quirks
        if not self.schema or self.schema.get("type") != "object":
            return None
        if not (route.model.structured_output or dialect.json_mode_only):
            return None
        # Most servers hold every token to the schema, which leaves the model no way to call a tool.
        if self.tools and not (with_tools or dialect.schema_with_tools):
            return None
        return {key: value for key, value in self.schema.items() if key not in ("$schema", "$id")}

    def openai_schema(self, route: Route) -> Json | None:
        """`native_schema`, as both of OpenAI's formats describe it."""
        schema = self.native_schema(route)
        return schema and {"name": "answer", "schema": schema, "strict": _is_strict(schema)}

    def strict_schema(self, route: Route, *, with_tools: bool = False) -> Json | None:
        """`native_schema`, for the APIs that have only a strict mode."""
        schema = self.native_schema(route, with_tools=with_tools)
        return schema if schema and _is_strict(schema) else None

    def declare_tools(self, route: Route, key: str = "parameters") -> list[Json]:
        """`key` names the schema's field."""
        plain = Feature.TOOL_SCHEMA_DETAILS in self.refused
        return [
            {
                "name": tool.name,
                "description": tool.description,
                key: tool_parameters(route, tool, plain=plain),
            }
            for tool in self.tools
        ]

    def needs_alternating_roles(self, route: Route) -> bool:
        is_known = route.quirks.alternates_roles or route.is_family(*_ALTERNATING_FAMILIES)
        return is_known or Feature.REPEATED_ROLES in self.refused

    def with_alternating_roles(self, route: Route) -> list[Message]:
        """The messages, such that prompts and answers take turns, with any calls and results between."""
        messages: list[Message] = []
        for message in self.messages:
            match messages[-1] if messages else None, message:
                case UserMessage(content=earlier), UserMessage(content=later):
                    messages[-1] = UserMessage((*earlier, *later))
                case ToolResult(), UserMessage():
                    messages += (AssistantMessage((Text("I have the results."),), route.origin), message)
                case AssistantMessage(), AssistantMessage():
                    messages += (UserMessage((Text("Continue."),)), message)
                case _:
                    messages.append(message)
        return messages


class WireRequest(Struct, frozen=True):
    path: str  # Below the base URL, with any query.
    body: Json  # The history comes last, so that a step's bytes start with those of the step before.
    headers: dict[str, str] = field(default_factory=dict)


def plain_if_text(blocks: list[Json]) -> str | list[Json]:
    """OpenAI's formats take a lone text as a string, which is all that some servers accept."""
    return blocks[0]["text"] if len(blocks) == 1 and "text" in blocks[0] else blocks


def add_turn(turns: list[Json], role: str, blocks: list[Json], key: str = "content") -> None:
    """For the APIs whose roles must alternate, and whose turns cannot be empty."""
    if turns and turns[-1]["role"] == role:
        turns[-1][key] += blocks
    elif blocks:
        turns.append({"role": role, key: blocks})


def trim_reasoning(content: Sequence[AssistantPart]) -> Sequence[AssistantPart]:
    """A cut reply can end in reasoning, which is valid only with the part that it led to."""
    end = len(content)
    while end and isinstance(content[end - 1], Reasoning):
        end -= 1
    return content[:end]


def _is_strict(node: Any) -> bool:
    """Whether it keeps to the common keywords, and each object requires all its properties and no others."""
    if not isinstance(node, dict) or not node.keys() <= _COMMON_KEYWORDS:
        return False
    if "type" not in node and "anyOf" not in node:
        return False
    children = [*node.get("properties", {}).values(), *node.get("anyOf", ())]
    if not all(map(_is_strict, children)) or ("items" in node and not _is_strict(node["items"])):
        return False
    types = node.get("type", ())
    if "object" in types:
        complete = set(node.get("required", ())) == set(node.get("properties", ()))
        return complete and node.get("additionalProperties") is False
    return "array" not in types or "items" in node
