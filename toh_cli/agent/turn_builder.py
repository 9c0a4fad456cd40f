"""The one place where a turn's model client, tools, system prompt and hooks are put together."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from msgspec.structs import replace

from toh_cli.agent import system_prompt
from toh_cli.agent.checkpointer import Checkpointer
from toh_cli.agent.extensions import Extensions, NestedInstructions, SubagentLimits
from toh_cli.agent.hooks import CacheMissDetector, JobWatcher, LoopDetector, McpTools, SandboxWarmUp, UrlTrust
from toh_cli.agent.model import ModelClient, ModelResolver, UsageTracker
from toh_cli.agent.overview import ProjectOverview, describe_folder
from toh_cli.agent.plan import Planning
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.config.project import settings_entries
from toh_cli.config.resources import Subagent, ToolLimits
from toh_cli.config.settings import McpSettings
from toh_cli.core.errors import TohError
from toh_cli.core.events import Emit
from toh_cli.core.messages import UserMessage
from toh_cli.core.options import Options, ToolSet
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import well_formed
from toh_cli.net.client import HttpClient
from toh_cli.providers.auth import add_known_keys
from toh_cli.providers.route import Route
from toh_cli.sessions.session import Session
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.registry import ToolRegistry, workspace_tools
from toh_cli.tools.task import RunSubagent, TaskTool
from toh_cli.tools.tool import Tool
from toh_cli.tools.web import WebFetchTool, WebSearchTool
from toh_cli.tools.workspace import Workspace
from toh_cli.transports.history import HistoryCache

if TYPE_CHECKING:
    from toh_cli.agent.check import Check
    from toh_cli.agent.command_hooks import CommandHooks
    from toh_cli.core.questions import Answers, PlanRequest, PlanResponse, QuestionRequest
    from toh_cli.tools.mcp import McpServers

_MCP_WAIT = 3.0  # Seconds that a turn waits for servers started earlier. Late tools cost a cache miss.


class TurnBuilder(Struct, kw_only=True, eq=False):
    """An agent shares its builder with its subagents."""

    cwd: Path
    options: Options
    redactor: Redactor
    http: HttpClient
    models: ModelResolver
    permissions: Permissions
    extensions: Extensions
    run_subagent: RunSubagent
    own_tools: Sequence[Tool[Any]]
    own_hooks: Sequence[Hooks]
    extra_mcp: Mapping[str, McpSettings]
    schema_hook: Callable[[], Hooks] | None
    answer: Callable[[QuestionRequest], Awaitable[Answers]] | None
    review_plan: Callable[[PlanRequest], Awaitable[PlanResponse]] | None

    checkpointer: Checkpointer = field(default_factory=Checkpointer)
    overview: ProjectOverview = field(default_factory=ProjectOverview)
    mcp: McpServers | None = None
    mcp_has_head_start: bool = False
    command_hooks: CommandHooks | None = None  # Created once the settings have a hook.
    variables: dict[str, str] = {}

    @property
    def attempts(self) -> int | None:
        return self.options.get("attempts")

    @property
    def check_command(self) -> str:
        """An empty option turns off the settings' check too."""
        given = self.options.get("check")
        return well_formed(self.models.settings.check if given is None else given).strip()

    @property
    def mcp_settings(self) -> Mapping[str, McpSettings]:
        return {} if self.options.get("no_tools") else {**self.extra_mcp, **self.models.settings.mcp}

    async def connect_mcp(self, emit: Emit | None, *, retry: bool = True, ahead: bool = False) -> None:
        """Start the servers. Problems wait for an `emit`. After a start `ahead`, turns wait only briefly."""
        self.mcp_has_head_start |= ahead
        if (servers := self.mcp_settings) or self.mcp:
            from toh_cli.tools.mcp import McpServers

            add_known_keys(self.redactor, self.models.settings)  # To keep them from the servers.
            self.mcp = self.mcp or McpServers(self.cwd, self.redactor)
            await self.mcp.connect(
                servers, retry=retry, wait=_MCP_WAIT if self.mcp_has_head_start and not ahead else None
            )
            if emit:
                self.mcp.report(emit)

    def load_hooks(self) -> None:
        """Reload the user's hooks. While an edit has broken the settings, the last good hooks stay."""
        try:
            entries = settings_entries(self.cwd)
        except TohError:
            return
        files = {file for entry in entries for file in entry.files()}
        self.permissions.policy.protected_files = [file.resolve() for file in files]
        self.variables = {name: text for entry in entries for name, text in entry.variables.items()}
        active = [entry for entry in entries if entry.is_active_hook]
        if active and not self.command_hooks:
            from toh_cli.agent.command_hooks import CommandHooks

            self.command_hooks = CommandHooks(self.checkpointer)
        if self.command_hooks:
            self.command_hooks.load(active)
            self.variables |= self.command_hooks.exports

    def build(
        self,
        route: Route | None,
        session: Session,
        workspace: Workspace,
        emit: Emit,
        take_steering: Callable[[], list[UserMessage]],
        parent: TurnContext | None,
        subagent: Subagent | None = None,
    ) -> TurnContext:
        """`route` is None for work that asks no model. `parent` is the turn that started a subagent."""
        workspace.variables = self.variables
        add_known_keys(self.redactor, self.models.settings, route.provider if route else None)
        tool_set = None if self.options.get("no_tools") else route.tool_set if route else "standard"
        limits = subagent.limits(self.cwd) if subagent else ToolLimits(None, (), False, self.cwd)
        model, planning = self.model_client(session, route, parent), Planning()
        tools = _workspace_tools(tool_set, route, limits) if tool_set else []
        if route and route.web_search == "tools":
            tools += (WebSearchTool(self.http, model.resolve), WebFetchTool(self.http, model.resolve))
        can_delegate = tool_set == "standard" and not parent
        tools += [*(self._asking_tools(planning) if can_delegate else ()), *self.own_tools]
        sections = self._sections(tool_set, parent.session if parent else session)
        if can_delegate and route:
            agents, models = self.extensions.resources.subagents, self.models.subagent_models()
            tools.append(
                TaskTool(self.run_subagent, agents, self.extensions.model_for, route.reference, models)
            )
            sections["subagents"] = system_prompt.list_task_choices(agents.values(), models)
        if tool_set == "standard":
            sections |= describe_folder(self.cwd, self.permissions)
        elif tool_set == "minimal" and not parent:
            self.overview.stop()
        if parent:
            role = self.extensions.role_of(subagent) if subagent else ""
            sections |= {"subagent": system_prompt.SUBAGENT, "definition": role}
            tools = [tool for tool in tools if limits.allows(tool.name)]
            model = replace(model, may_search=limits.allows("web_search"))
        step_limits = self.options.get("max_steps"), subagent.max_steps if subagent else None
        turn = TurnContext(
            session=session,
            model=model,
            tools=ToolRegistry(tools),
            sections=system_prompt.clean_sections(sections, self.redactor),
            hooks=_subagent_hooks(parent, limits) if parent else self._new_hooks(planning),
            workspace=workspace,
            permissions=self.permissions,
            emit=emit,
            take_steering=take_steering,
            max_steps=min(filter(None, step_limits), default=None),
            parent=parent,
            subagent=subagent.name if subagent else "",
        )
        if self.mcp and tool_set != "minimal":
            (mcp_tools := McpTools(self.mcp, tools, keep=limits.allows)).add_to(turn)
            turn.hooks = [mcp_tools, *turn.hooks]
        return turn

    def model_client(
        self, session: Session, route: Route | None = None, parent: TurnContext | None = None
    ) -> ModelClient:
        if parent and route:
            model = replace(parent.model, history_cache=HistoryCache())
            if route.reference == self.models.selection.reference:
                return model
            return replace(model, reference=route.reference, max_tokens=None)
        return ModelClient(
            http=self.http,
            resolver=self.models,
            tracker=UsageTracker(self.options.get("max_cost")),
            session=session,
            thinking=self.models.selection.thinking if route else None,
            max_tokens=self.options.get("max_tokens"),
        )

    def _sections(self, tool_set: ToolSet | None, session: Session) -> system_prompt.Sections:
        system, instructions = self.options.get("system"), self.extensions.instructions.at_start()
        if system is None and (stored := session.system_prompt):
            system = stored.sections.get(system_prompt.USER_SYSTEM)  # A session keeps its --system.
        if tool_set == "minimal":
            return system_prompt.minimal_sections(self.cwd, system, instructions)
        skills = self.extensions.resources.skills.values() if tool_set else ()
        permissions = self.permissions.describe() if tool_set else None
        return system_prompt.prompt_sections(self.cwd, system, instructions, skills, permissions)

    def _asking_tools(self, planning: Planning) -> list[Tool[Any]]:
        """The tools that ask the user. They do not depend on the mode, so changing it keeps the cache."""
        if not (self.answer or self.review_plan):
            return []
        from toh_cli.tools.ask_user import AskUserQuestionTool, ExitPlanModeTool

        tools: list[Tool[Any]] = [AskUserQuestionTool(self.answer)] if self.answer else []
        return [*tools, ExitPlanModeTool(self.review_plan, planning.keep)] if self.review_plan else tools

    def _new_hooks(self, planning: Planning) -> list[Hooks]:
        """The checkpointer comes last, so that its checkpoint covers what the other hooks change."""
        own = map(self.checkpointer.attributing, self.own_hooks)
        schema_check = [self.schema_hook()] if self.schema_hook else []
        built_in = [self.overview, UrlTrust(), JobWatcher(), LoopDetector(), CacheMissDetector()]
        built_in += (NestedInstructions(self.extensions), planning)
        check = [self.new_check(is_required=bool(self.options.get("check")))] if self.check_command else []
        commands = [self.command_hooks] if self.command_hooks else []
        return [*own, *commands, *schema_check, *check, *built_in, SandboxWarmUp(), self.checkpointer]

    def new_check(self, *, is_required: bool) -> Check:
        from toh_cli.agent.check import Check

        timeout = self.models.settings.check_timeout
        return Check(self.check_command, timeout, self.checkpointer, is_required=is_required)


def _workspace_tools(tool_set: ToolSet, route: Route | None, limits: ToolLimits) -> list[Tool[Any]]:
    is_gpt = bool(route and route.is_family("gpt", "codex"))
    tools = workspace_tools(tool_set, prefers_patches=is_gpt)
    if all(limits.allows(tool.name) for tool in tools):
        return tools
    # Only the standard set has one tool for each action, so only there can some be left out.
    return workspace_tools("standard", prefers_patches=is_gpt and limits.allows("apply_patch"))


def _subagent_hooks(parent: TurnContext, limits: ToolLimits) -> list[Hooks]:
    """The limits come last, since another hook can rewrite a call."""
    return [*(hook for hook in parent.hooks if hook.runs_in_subagents), SubagentLimits(limits)]
