"""The options of an agent, and the closed sets of names that settings, options and the log share."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, get_args, get_type_hints

import msgspec
from msgspec import Meta

Mode = Literal["read-only", "ask", "auto", "full"]
AgentMode = Literal[Mode, "plan"]  # Plan mode is entered in a conversation, and ends with an approved plan.

ToolSet = Literal["standard", "minimal"]

WireApi = Literal[
    "chat_completions", "responses", "anthropic_messages", "google_generative_ai", "bedrock_converse"
]

AuthKind = Literal["bearer", "api_key", "azure_api_key", "aws_sdk_default", "custom_headers", "oauth", "none"]

ThinkingLevel = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]
THINKING_LEVELS: tuple[ThinkingLevel, ...] = get_args(ThinkingLevel)

# "omit" sends no thinking field, which leaves the choice to the vendor.
Thinking = Literal[ThinkingLevel, "omit"]

MAX_COST = 1e9  # US dollars. A finite bound, so that infinity is refused as a budget.
MAX_ATTEMPTS = 16


class Options(TypedDict, total=False):
    """Named as the command line's flags are. None leaves a choice to the session, then to the settings."""

    cwd: str | Path | None
    worktree: str | None
    add_dir: Sequence[str | Path] | None
    provider: str | None
    model: str | None
    fallback_model: Sequence[str] | None
    thinking: Thinking | None
    system: str | None
    web_search: bool | None
    mode: Mode | None
    allow: Sequence[str] | None
    deny: Sequence[str] | None
    no_tools: bool
    tool_set: ToolSet | None
    keep_jobs: bool
    continue_: bool
    resume: str | None
    no_session: bool
    max_tokens: Annotated[int, Meta(ge=1)] | None
    max_steps: Annotated[int, Meta(ge=1)] | None
    max_cost: Annotated[float, Meta(gt=0, le=MAX_COST)] | None
    check: Annotated[str, Meta(pattern=r"\S")] | None
    attempts: Annotated[int, Meta(ge=1, le=MAX_ATTEMPTS)] | None
    attempt_model: Sequence[str] | None
    schema: str | Path | dict[str, Any] | None
    record: str | Path | None
    replay: str | Path | None


def check_options(options: Options) -> None:
    """Raise TypeError for an unknown option, and ValueError for a value that it cannot have."""
    types = get_type_hints(Options, include_extras=True)
    for name, value in options.items():
        if name not in types:
            raise TypeError(f"There is no option {name!r}. The options are: {', '.join(types)}.")
        kind = types[name]
        if name == "add_dir":
            kind = Sequence[str] | None
            if isinstance(value, list | tuple):
                value = [str(each) if isinstance(each, PathLike) else each for each in value]
        if Path in get_args(kind):  # msgspec has no paths.
            is_valid = isinstance(value, str | PathLike | None) or (name == "schema" and type(value) is dict)
            if not is_valid:
                raise ValueError(f"Invalid {name}: expected a path, got {type(value).__name__}.")
            continue
        try:
            msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise ValueError(f"Invalid {name}: {error}.") from None
    for first, second in (("continue_", "resume"), ("record", "replay")):
        if options.get(first) and options.get(second):
            raise ValueError(f"{first} and {second} cannot be used together.")


def clamp_thinking(level: Thinking, offered: Sequence[ThinkingLevel]) -> Thinking:
    """`level` if it is offered, else the next higher one, else the next lower."""
    if level == "omit":
        return level
    rank = THINKING_LEVELS.index(level)
    nearest_first = (*THINKING_LEVELS[rank:], *reversed(THINKING_LEVELS[:rank]))
    return next((candidate for candidate in nearest_first if candidate in offered), "omit")
