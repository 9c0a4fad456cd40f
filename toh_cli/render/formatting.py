"""How counts, money, time, calls and images are written. Piped runs use it, so it does not import Rich."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import msgspec

from toh_cli.core.messages import Image, Json, ToolCall, ToolResult, Usage
from toh_cli.core.text import exact_start, one_line, printable, visible

if TYPE_CHECKING:
    from toh_cli.core.events import CheckResult
    from toh_cli.tools.tool import Tool

# A JSON field with a string value, whose closing quote may not have arrived yet.
_STRING_FIELD = r'"(\w+)"\s*:\s*"((?:[^"\\]|\\u[0-9a-fA-F]{4}|\\[^u])*)'


def format_tokens(count: int) -> str:
    """`950`, `12.3k`, `128k`, `1.2M`."""
    if count < 1000:
        return str(count)
    scaled, unit = (count / 1e3, "k") if count < 999_500 else (count / 1e6, "M")
    return f"{scaled:.{0 if scaled >= 100 else 1}f}".removesuffix(".0") + unit


def format_cost(dollars: float, is_estimate: bool = False) -> str:
    """`$0.0021`, `$0.034`, or `~$1.20` for an estimate. Something spent never shows as nothing."""
    if 0 < dollars < 0.0001:
        return "<$0.0001"
    places = 4 if 0 < dollars < 0.01 else 3 if 0 < dollars < 0.1 else 2
    return f"{'~' if is_estimate else ''}${dollars:,.{places}f}"


def format_seconds(seconds: float) -> str:
    """`0.4s`, `12s`, `3m 05s`, `1h 02m`."""
    if seconds < 9.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def format_share(share: float) -> str:
    """A percentage, rounded down so that only the whole shows as 100%."""
    return f"{int(share * 100 + 1e-9)}%"


def format_input(usage: Usage) -> str:
    """`12.3k in (98% cached)`."""
    return f"{format_tokens(usage.prompt)} in ({format_share(usage.cache_hit_rate)} cached)"


def format_totals(usage: Usage, cost: float | None, is_estimate: bool) -> str:
    price = [] if cost is None else [format_cost(cost, is_estimate)]
    return " · ".join([format_input(usage), f"{format_tokens(usage.output)} out", *price])


def format_bytes(size: int) -> str:
    if size < 1000:
        return f"{size} B"
    return f"{size / 1e3:.1f} KB" if size < 999_950 else f"{size / 1e6:.1f} MB"


def format_verdict(check: CheckResult) -> str:
    if not check.ok:
        return "check failed" if check.runs else "check not run"
    return "check passed" + (f" on run {check.runs}" if check.runs > 1 else "")


def format_changed_tests(check: CheckResult) -> str:
    return f"tests changed: {one_line(', '.join(check.tests_changed), 1000)}"


def describe_check(check: CheckResult) -> str:
    return format_verdict(check) + (f"; {format_changed_tests(check)}" if check.tests_changed else "")


def describe_call(call: ToolCall) -> str:
    """One printable line, such as `read src/a.py`."""
    return (exact_start if is_command(call) else one_line)(f"{call.name} {call_subject(call)}", 160)


def is_command(call: ToolCall) -> bool:
    return tool_for(call.name).kind == "execute"


def exact_subject(call: ToolCall) -> str:
    """The call's whole subject, with hidden characters escaped. Tabs and line breaks stay."""
    return visible(call_subject(call), keep="\t\n")


def describe_outcome(result: ToolResult | None) -> str:
    """How a call ended, unless it simply went well: `exit 1`, `denied`, `timed out after 5 s`."""
    if result is None:
        return "interrupted"
    facts = (f"exit {result.exit_code}" if result.exit_code else "", result.state)
    return ", ".join(filter(None, facts)) or ("" if result.status == "ok" else result.status)


def call_subject(call: ToolCall) -> str:
    """What the call works on, as far as its arguments have arrived. The text is not sanitised."""
    return tool_for(call.name).subject(call.parsed_arguments() or _strings_so_far(call.arguments))


def tool_for(name: str) -> type[Tool[Any]]:
    """The class that says how a call is shown. The import is late, to keep the tools out of start-up."""
    from toh_cli.tools.registry import tool_class

    return tool_class(name)


def _strings_so_far(arguments: str) -> Json:
    found: Json = {}
    for name, quoted in re.findall(_STRING_FIELD, arguments[:2000]):
        try:
            found[name] = msgspec.json.decode(f'"{quoted}"')
        except ValueError:  # Half of a surrogate pair, or a raw newline.
            found[name] = quoted
    return found


def caption(image: Image) -> str:
    return f"{one_line(image.name, 200) or 'image'} ({image.width}×{image.height})"


def data_url(image: Image) -> str | None:
    """None if the image is no longer stored."""
    import base64

    from toh_cli.images.store import ImageLost, load_image

    try:
        return f"data:{image.media_type};base64,{base64.b64encode(load_image(image)).decode()}"
    except ImageLost:
        return None


def fenced(text: str, language: str = "text") -> str:
    """`text` in a Markdown code block, with a fence that nothing in the text can close."""
    text = printable(text).strip("\n")
    fence = backticks_around(text, at_least=3)
    return f"{fence}{language}\n{text}\n{fence}"


def backticks_around(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("``*", text))])
