"""Commands about what the next turn runs with: its mode, rules, context, check and set-up."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace
from rich.segment import Segment

from toh_cli.config.editing import editing_settings
from toh_cli.config.inventory import Item
from toh_cli.config.project import forget_chat_mode, saved_chat_mode, trust_request
from toh_cli.config.settings import load_settings
from toh_cli.core.errors import TohError, suggest
from toh_cli.core.events import discard
from toh_cli.core.messages import Usage
from toh_cli.core.options import MAX_ATTEMPTS, AgentMode, Thinking
from toh_cli.core.paths import repository_root
from toh_cli.core.text import plural, visible
from toh_cli.providers.route import Model
from toh_cli.render.formatting import format_share, format_tokens, format_totals
from toh_cli.render.notices import attempt_reports
from toh_cli.render.rows import ACCENT, INDENT, MARGIN, MUTED, STRONG, Block, Row, Spans, dotted, wrap
from toh_cli.render.setup import InventoryBlock, guess_remark
from toh_cli.tools.permissions import RuleInfo
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Menu, MenuItem, Pager
from toh_cli.tui.drawing import BLANK, line, phrase
from toh_cli.tui.pickers import Name, Option, Picker, named_options
from toh_cli.tui.questions import ask_trust

if TYPE_CHECKING:
    from toh_cli.tools.mcp import ServerStatus


_BAR_WIDTH = 48
_SHARE_BAR_WIDTH = 20
MODES: dict[AgentMode, str] = {
    "read-only": "Reads and searches, and changes nothing",
    "ask": "Asks before each edit and command",
    "auto": "Edits freely, and runs commands in a sandbox",
    "plan": "Changes nothing until you approve a plan",
    "full": "Does anything without asking",
}
_LEVELS: dict[Thinking, str] = {
    "off": "No reasoning",
    "minimal": "Minimal reasoning",
    "low": "Light reasoning",
    "medium": "Moderate reasoning",
    "high": "Deep reasoning",
    "xhigh": "Deeper reasoning",
    "max": "Maximum reasoning: slow and expensive",
    "omit": "The provider's default",
}
_RULE_SOURCES = {
    "flag": "for this session",  # /worktree passes the session's own rules on as flags.
    "settings": "from the settings",
    "session": "for this session",
    "command": "for the running command",
    "saved": "saved for this project",
}
_INIT_PROMPT = (
    "Study this project, then write an AGENTS.md for coding agents, or improve the one that is there. Say "
    "what the project is, how to build, test and lint it (one test too), how the code is laid out, and which "
    "conventions a newcomer would get wrong. Keep it under 60 lines, and include only what you have checked."
)


class ContextView(Block, frozen=True):
    model: Model
    tokens: int
    estimates: Mapping[str, int]
    usage: Usage
    cost: float | None
    cost_is_estimate: bool = False

    @property
    def content(self) -> str:
        return "\n".join(self.estimates)

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        window = self.model.context_window
        fill = f"{format_tokens(self.tokens)} of {format_tokens(window)}{guess_remark(self.model)} tokens"
        heading = [Segment("Context", STRONG), phrase(self.model.id), Segment(fill)]
        yield from wrap(dotted([part] for part in heading), width, MARGIN)
        share = self.tokens / window
        yield line([*_bar(share, min(_BAR_WIDTH, width - 8)), Segment(f" {format_share(share)}")], width)
        yield BLANK
        yield from self._share_rows(width)
        if self.usage.prompt:
            yield BLANK
            totals = format_totals(self.usage, self.cost, self.cost_is_estimate)
            yield from wrap([Segment(f"This session: {totals}", MUTED)], width, MARGIN)

    def _share_rows(self, width: int) -> Iterator[Row]:
        """The estimates are scaled to the total, which is the provider's own count."""
        whole, column = sum(self.estimates.values()) or 1, max(map(len, self.estimates), default=0)
        for name, estimate in sorted(self.estimates.items(), key=lambda item: -item[1]):
            share = estimate / whole
            figures = f"{format_tokens(round(share * self.tokens)):>7}{INDENT}"
            bar = _bar(share, min(_SHARE_BAR_WIDTH, width - column - len(figures) - len(INDENT)))
            yield line([Segment(name.ljust(column)), Segment(figures, MUTED), bar[0]], width)


def _bar(share: float, width: int) -> Spans:
    filled = max(min(round(share * width), width), 1)
    return [Segment("━" * filled, ACCENT), Segment("─" * (width - filled), MUTED)]


async def choose(
    chat: Chat, title: str, descriptions: Mapping[Name, str], current: str, typed: str
) -> Name | None:
    """The name that was typed after the command or, without one, that the user picks."""
    if not typed:
        return await chat.view.open(Picker(title, named_options(descriptions, current)))
    if named := next((name for name in descriptions if name == typed.lower()), None):
        return named
    raise TohError("USAGE", f"{title} cannot be {typed!r}.", f"Choose from {', '.join(descriptions)}.")


async def thinking(chat: Chat, typed: str) -> None:
    model = chat.agent.route.model
    if not model.thinking_levels:
        command = "toh models set PROVIDER/MODEL --thinking-levels ..."
        hint = suggest("If it has some, set them with {}.", command, "/providers")
        raise TohError("UNSUPPORTED_REASONING_EFFORT", f"{model.id} has no thinking levels.", hint)
    offered = (*model.thinking_levels, model.default_thinking)
    levels = {level: description for level, description in _LEVELS.items() if level in offered}
    if level := await choose(chat, f"Thinking of {model.id}", levels, chat.agent.thinking, typed):
        chat.agent.set_thinking(level)


async def mode(chat: Chat, typed: str) -> None:
    current = chat.agent.mode
    wanted = _next_mode(current) if typed == "next" else await choose(chat, "Mode", MODES, current, typed)
    if wanted == "full" and current != "full":
        wanted = await chat.view.open(_full_mode_warning(current)) or current
    if wanted:
        chat.agent.mode = wanted
        chat.flash(MODES[wanted])


def _next_mode(mode: AgentMode) -> AgentMode:
    modes = list(MODES)
    return modes[(modes.index(mode) + 1) % len(modes)]


def _full_mode_warning(current: AgentMode) -> Menu[AgentMode]:
    warning = "The model could run any command, read your keys and change any of your files, without asking."
    items: list[MenuItem[AgentMode]] = [
        MenuItem("ctrl+y", "Yes, allow everything", "full"),  # No letter: a prompt may be on its way.
        MenuItem("n", f"No, stay in {current} mode", current),
        MenuItem("shift+tab", f"Skip to {_next_mode('full')} mode", _next_mode("full")),
    ]
    return Menu("Switch to full mode?", [warning], items, default=1)


async def add_dir(chat: Chat, typed: str) -> None:
    if not typed:
        raise TohError("USAGE", "/add-dir needs a folder.", "Type its path after the command.")
    folder = chat.agent.add_dir(typed.strip("'\""))
    chat.note(f"{folder} is part of the workspace until toh exits.")


async def context(chat: Chat, _: str) -> None:
    agent = chat.agent
    route, session = agent.route, agent.session
    tokens, breakdown = agent.context_tokens(), agent.context_breakdown()
    chat.note(ContextView(route.model, tokens, breakdown, session.usage, session.cost, route.price_is_stale))


async def compact(chat: Chat, focus: str) -> None:
    chat.view.transcript.follow()
    await chat.run_turn(chat.agent.compact(chat.pastes.unfold(focus)), f"/compact {focus}")


async def retry(chat: Chat, _: str) -> None:
    await chat.retry()


async def init(chat: Chat, instructions: str) -> None:
    await chat.send(f"{_INIT_PROMPT}\n\n{instructions}".strip())


async def permissions(chat: Chat, query: str) -> None:
    """Lists the rules, and the answer to the offer of `auto`. Enter removes one."""
    repository = repository_root(chat.agent.cwd)
    while True:
        options: list[Option[RuleInfo | str]] = [
            Option(rule, visible(rule.text), note=_RULE_SOURCES[rule.source], group=rule.effect.title())
            for rule in sorted(chat.agent.rules(), key=lambda rule: rule.effect)
        ]
        if repository and (saved := saved_chat_mode(repository)):
            label = f"Start chats in {saved} mode"
            options.append(Option(label, label, note=_RULE_SOURCES["saved"], group="Mode"))
        empty = "Nothing matches." if options else "There are no rules. An approval can add one."
        picker = Picker(f"Permissions · {chat.agent.mode} mode", options, query=query, empty=empty)
        picker.hints |= {"Enter": "remove", "Esc": "close"}
        if not (chosen := await chat.view.open(picker)):
            return
        name = chosen if isinstance(chosen, str) else visible(chosen.text)
        if not await chat.confirm("Remove this?", [name], "Remove it", "Keep it"):
            continue
        if isinstance(chosen, RuleInfo):
            await _remove_rule(chat, chosen)
        elif repository:
            await asyncio.to_thread(forget_chat_mode, repository)
        chat.note(f"Removed: {name}")


async def _remove_rule(chat: Chat, rule: RuleInfo) -> None:
    """A rule in the project's settings is not the chat's to edit, which the agent's error says."""
    agent = chat.agent
    if rule.source == "settings" and rule.text in getattr(load_settings(), rule.effect):
        await asyncio.to_thread(_remove_from_settings, rule)
        mode = agent.mode
        agent.apply_settings()
        agent.mode = mode
    if rule in agent.rules():
        await agent.remove_rule(rule.text)


def _remove_from_settings(rule: RuleInfo) -> None:
    with editing_settings() as document:
        listed = document.setdefault(rule.effect, [])
        while rule.text in listed:
            listed.remove(rule.text)


async def review_trust(chat: Chat, _: str) -> None:
    if request := trust_request(chat.root):
        await ask_trust(chat, request)
        chat.start_servers()
    else:
        chat.flash("Nothing waits for trust")


async def plan(chat: Chat, task: str) -> None:
    await mode(chat, "plan")
    if task:
        chat.refresh()
        await chat.send(task)


async def check(chat: Chat, typed: str) -> None:
    agent = chat.agent
    if typed:
        agent.check = "" if typed == "off" else chat.pastes.unfold(typed)
    if agent.check:
        chat.note(f"The check is `{agent.redactor.redact(agent.check)}`. /check off removes it.")
    else:
        chat.note("There is no check. /check COMMAND sets one, which every turn must then pass.")


async def attempts(chat: Chat, typed: str) -> None:
    agent, (word, *task) = chat.agent, typed.split(maxsplit=1) or [""]
    if not word and chat.last_attempts:
        await chat.view.open(Pager("The last attempts", attempt_reports(chat.last_attempts, is_whole=True)))
    elif typed == "off":
        agent.attempts = None
        chat.note("Prompts run in the workspace again.")
    elif word not in map(str, range(1, MAX_ATTEMPTS + 1)):
        hint = "/attempts 4 TASK tries one task four times, and /attempts 4 every later prompt."
        raise TohError("USAGE", f"/attempts needs a number from 1 to {MAX_ATTEMPTS}.", hint)
    elif task:
        usual, agent.attempts = agent.attempts, int(word)
        try:
            await chat.send(*task)
        finally:
            agent.attempts = usual
        chat.retry_command = chat.retry_command and f"/attempts {typed}"  # Not in the workspace itself.
    else:
        agent.attempts = int(word)
        chat.note(f"Each prompt runs as {plural(agent.attempts, 'attempt')}, until /attempts off.")


async def skills(chat: Chat, _: str) -> None:
    items = [_in_chat(item, chat) for item in chat.agent.inventory() if item.kind in ("skill", "command")]
    empty = "There are no skills or commands. They go in .toh/skills/NAME/SKILL.md and .toh/commands/NAME.md."
    chat.note(InventoryBlock(items, chat.agent.cwd, empty))


async def agents(chat: Chat, _: str) -> None:
    items = [item for item in chat.agent.inventory() if item.kind in ("instructions", "subagent")]
    empty = "There are no subagents or instructions. They go in .toh/agents/NAME.md and AGENTS.md."
    chat.note(InventoryBlock(items, chat.agent.cwd, empty))


async def hooks(chat: Chat, _: str) -> None:
    items = [item for item in chat.agent.inventory() if item.kind == "hook"]
    empty = "There are no hooks. They go in [[hooks.EVENT]] in config.toml, or in .claude/settings.json."
    chat.note(InventoryBlock(items, chat.agent.cwd, empty))


async def mcp(chat: Chat, _: str) -> None:
    statuses = await chat.wait("Connecting to the MCP servers", chat.agent.mcp_servers(discard))
    if statuses is not None:
        by_name = {status.name: status for status in statuses}
        items = [_live(item, by_name.get(item.name)) for item in chat.agent.inventory() if item.kind == "mcp"]
        chat.note(InventoryBlock(items, chat.agent.cwd, "There are no MCP servers. `toh mcp add` adds one."))
        chat.start_servers()


def _live(item: Item, status: "ServerStatus | None") -> Item:
    if item.state != "loaded":
        return item
    if not (status and status.state == "connected"):
        return replace(item, state="skipped", reason=status.summary if status else "tools are off")
    return replace(item, reason=" · ".join(filter(None, (status.summary, ", ".join(status.tools)))))


def _in_chat(item: Item, chat: Chat) -> Item:
    if item.state == "skipped" or not chat.commands.is_reserved(item.name):
        return item
    clash = f"/{item.name} is the chat's own, so call this one as /{item.kind}:{item.name}"
    return replace(item, reason="; ".join(filter(None, (item.reason, clash))))
