"""Commands that show what toh made of the user's set-up, from skills to MCP servers."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from toh_cli.config.inventory import Item
from toh_cli.core.events import discard
from toh_cli.render.setup import InventoryBlock
from toh_cli.tui.chat import Chat, SlashCommand

if TYPE_CHECKING:
    from toh_cli.tools.mcp import ServerStatus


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


COMMANDS = (
    SlashCommand("skills", "Show the skills and commands, and their files", skills),
    SlashCommand("agents", "Show the subagents and instruction files", agents, ("memory",)),
    SlashCommand("hooks", "Show the hooks, and their files", hooks),
    SlashCommand("mcp", "Show the MCP servers, with their files and tools", mcp),
)
