"""Getting to a model that works: the first run, `/login`, `/model` and importing providers."""

from collections.abc import Sequence
from functools import partial

from rich.style import Style

from toh_cli.config.settings import Settings, looks_like_key
from toh_cli.core.errors import TohError
from toh_cli.core.text import plural
from toh_cli.manage import setup as flow
from toh_cli.manage.import_sources import PROGRAMS
from toh_cli.manage.importing import ImportPlan, PlannedProvider, apply_import, plan_import
from toh_cli.manage.models import ListedModel, ProviderInfo, list_models, list_providers
from toh_cli.manage.providers import draft_provider, suggested_name
from toh_cli.providers.auth import usable_providers
from toh_cli.providers.presets import FIRST_RUN, PRESETS, VENDOR_ALIASES
from toh_cli.providers.resolve import choose_model
from toh_cli.render.rows import BAD, GOOD, MUTED, WARNING
from toh_cli.render.setup import planned_key
from toh_cli.tui.chat import Chat, preflight_error
from toh_cli.tui.commands.models import ModelPicker, PickerAction, current_model, switch_model
from toh_cli.tui.dialogs import Body, Option, Pager
from toh_cli.tui.drawing import Listing, TextBlock
from toh_cli.tui.pickers import Picker
from toh_cli.tui.setup_screen import ChatPrompter, Handler, Screen, ScreenItem, done, problem, warning

_POPULAR = tuple(FIRST_RUN.values())
_PROGRAM_NAMES = {
    "claude-code": "Claude Code",
    "codex": "Codex",
    "opencode": "OpenCode",
    "cc-switch": "CC Switch",
}
_FILE = "file"
_TITLE = "Choose a provider"
_MODEL_KEYS: dict[str, PickerAction] = {
    "enter": "choose",
    "ctrl+s": "set default",
    "ctrl+e": "edit",
    "tab": "all providers",
}


class ConnectScreen(Screen):
    """Ends once an item returns the id of a provider that is ready, and keeps it in `provider`."""

    def __init__(self, chat: Chat, title: str) -> None:
        super().__init__(chat)
        self.provider: str | None = None
        self._title = title

    def title(self) -> str:
        return self._title

    def items(self) -> Sequence[ScreenItem]:
        known = {info.id: info for info in list_providers(self.settings, every_preset=True)}
        own = [
            id for id, info in known.items() if (info.configured or info.has_secret) and id not in _POPULAR
        ]
        others = [id for id in known if id not in (*_POPULAR, *own)]
        own_endpoints: list[tuple[Handler, str, str]] = [
            (partial(flow.add_at_url, self.prompter), "Paste a URL", "Any compatible endpoint"),
            (self._add_local_server, "Find a local server", "Ollama, LM Studio, llama.cpp, vLLM"),
            (partial(import_providers, self.chat), "Import", "From Claude Code, Codex and others"),
        ]
        return [
            *(self._item(known[id], "") for id in (*_POPULAR, *own)),
            *(ScreenItem(*fields, group="Your own") for fields in own_endpoints),
            *(self._item(known[id], "More providers") for id in others),
        ]

    def extra(self, typed: str) -> Sequence[ScreenItem]:
        add = partial(flow.add_at_url, self.prompter, typed)
        return [ScreenItem(add, "Use this URL", typed)] if ":" in typed else []

    def handled(self, result: object) -> None:
        if isinstance(result, str):
            self.provider, self.finished = result, True

    def _item(self, info: ProviderInfo, group: str) -> ScreenItem:
        names = [info.id, *(alias for alias, vendor in VENDOR_ALIASES.items() if vendor == info.id)]
        if info.id in _POPULAR:  # People know these by their models' names.
            names.append(PRESETS[info.id].default_model.partition("-")[0])
        connect = partial(flow.connect, self.prompter, info.id)
        # One that the user has not touched says nothing of its key.
        note, style = status_of(info) if info.configured or info.has_secret else ("", MUTED)
        return ScreenItem(
            connect, info.name, host_label(info), note, group, " ".join(names), note_style=style
        )

    async def _add_local_server(self) -> str | None:
        if fields := await flow.choose_local_server(self.prompter):
            return await flow.add(self.prompter, draft_provider(suggested_name(fields), fields))
        return None


class _FirstRunScreen(ConnectScreen):
    """For a chat that has no model to talk to."""

    escape_label = "not now"

    def intro(self) -> Body:
        not_ready = preflight_error(self.chat.agent)
        if not_ready and not_ready.reason != "NO_MODEL":
            return [problem(not_ready)]
        kept = " Your prompt is sent once it has one." if self.chat.agent.queued else ""
        return [TextBlock(f"toh needs a model to work with.{kept}", MUTED)]

    def extra(self, typed: str) -> Sequence[ScreenItem]:
        """This screen opens by itself, so what is typed into it can be meant for the model."""

        async def keep() -> None:
            self.chat.submit(typed, follow_up=True)

        async def leave() -> None:
            self.chat.view.exit()

        if typed.startswith("/") and self.chat.commands.get(typed[1:]) is self.chat.commands.get("quit"):
            return [ScreenItem(leave, typed, "Leave toh")]
        is_prompt = " " in typed and not typed.startswith(("/", "!")) and not looks_like_key(typed)
        return [ScreenItem(keep, "Keep this as my prompt")] if is_prompt else super().extra(typed)


async def setup(chat: Chat, _: str) -> None:
    """A chosen model that lacks only its key is asked for just that."""
    await chat.view.typing_pause()
    not_ready = preflight_error(chat.agent)
    screen, is_done = (_FirstRunScreen if not_ready else ConnectScreen)(chat, _TITLE), False
    if not_ready and not_ready.reason == "MISSING_CREDENTIAL":
        try:
            is_done = await _log_in(chat, chat.agent.selection.provider)
        except TohError as error:
            screen.messages = [problem(error)]
    if not is_done:
        await _connect(screen)
    if preflight_error(chat.agent):
        chat.note(warning("No model is ready yet.", "/setup connects one."))


async def login(chat: Chat, id: str) -> None:
    await (_log_in(chat, id) if id else _connect(ConnectScreen(chat, _TITLE)))


async def model(chat: Chat, typed: str) -> None:
    settings = chat.agent.settings
    if not usable_providers(settings):
        await setup(chat, "")
        return
    picker = ModelPicker(chat, "Model", _MODEL_KEYS, query=typed)
    chosen = (_named(settings, typed) if typed else None) or await picker.pick()
    if chosen is None:
        return
    if any(each.id == chosen.provider for each in usable_providers(settings)):
        await switch_model(chat, chosen, as_default=picker.action == "set default")
    elif provider := await flow.connect(ChatPrompter(chat), chosen.provider):
        await switch_model(
            chat, ListedModel(provider, chosen.model), as_default=picker.action == "set default"
        )


def _named(settings: Settings, typed: str) -> ListedModel | None:
    """The one usable model with that id or, failing that, any provider's with that `PROVIDER/MODEL`."""
    usable = [each for each in list_models(settings) if typed in (each.reference, each.model.id)]
    named = usable or [each for each in list_models(settings, everything=True) if each.reference == typed]
    return named[0] if len(named) == 1 else None


def _lacks_default(chat: Chat) -> bool:
    """Whether no default model is saved, or its provider is gone or disabled."""
    settings = chat.agent.settings
    try:
        choose_model(settings, None, None)
    except TohError:
        return True
    return settings.model is None


async def _log_in(chat: Chat, id: str) -> bool:
    """Goes on to the choice of a model, unless the chat now has one that works."""
    had_model, as_default = bool(current_model(chat)), _lacks_default(chat)
    if (ready := await flow.authenticate(ChatPrompter(chat), id)) and (
        not had_model or preflight_error(chat.agent)
    ):
        await _start_with(chat, ready, as_default=as_default)
    return ready is not None


async def _connect(screen: ConnectScreen) -> None:
    as_default = _lacks_default(screen.chat)
    await screen.run()
    if screen.provider:
        await _start_with(screen.chat, screen.provider, as_default=as_default)


async def _start_with(chat: Chat, provider: str, *, as_default: bool) -> None:
    picker = ModelPicker(chat, f"Choose a model of {provider}", {"enter": "choose"}, provider=provider)
    if chosen := await picker.pick():
        await switch_model(chat, chosen, as_default=as_default)


async def import_providers(chat: Chat) -> str | None:
    """Returns the id of one of the imported providers, a usable one if there is any."""
    options = [Option(source, _PROGRAM_NAMES.get(source, source)) for source in PROGRAMS]
    options.append(Option(_FILE, "A file", "What `toh providers export` printed"))
    body: Body = [TextBlock("Providers and their API keys are copied. You see them first.", MUTED)]
    source: str | None = None
    while source := await chat.view.open(Picker("Import from", options, body=body, start=source)):
        try:
            plan = await _read_source(chat, source)
            if plan and (id := await _confirm_import(chat, plan)):
                return id
        except TohError as error:
            body = [problem(error)]
    return None


async def _read_source(chat: Chat, source: str) -> ImportPlan | None:
    if source == _FILE:
        if not (
            path := await ChatPrompter(chat).text(
                "The file to import", (), str, placeholder="~/providers.json"
            )
        ):
            return None
        source = f"./{path}" if path in ("-", *PROGRAMS) else path  # Here these too can only be files.
    return await chat.wait("Reading its settings", plan_import(source))


async def _confirm_import(chat: Chat, plan: ImportPlan) -> str | None:
    left_out = [warning("Not everything is copied.", *plan.notes)] if plan.notes else []
    if not plan.providers:
        await chat.view.open(Pager("There is nothing new to import", left_out))
        return None
    count = plural(len(plan.providers), "provider")
    preview = [Listing([(each.draft.provider.id, _preview(each)) for each in plan.providers]), *left_out]
    if not await chat.confirm(f"Import {count}?", preview, "Import", "Cancel"):
        return None
    if (keys := await flow.ask_missing_keys(ChatPrompter(chat), plan.lacking_keys)) is None:
        return None
    if (notes := await chat.wait("Importing", apply_import(plan, keys))) is None:
        return None
    chat.note(done(f"Imported {count}.", notes))
    return min(
        plan.providers, key=lambda each: each.lacks_key and each.draft.provider.id not in keys
    ).draft.provider.id


def _preview(planned: PlannedProvider) -> str:
    provider = planned.draft.provider
    models = [plural(len(provider.table.models), "model")] if provider.table.models else []
    facts = " · ".join([provider.api, f"key {planned_key(planned)[0]}", *models])
    return "\n".join(
        [provider.unchecked_url, facts, *(f"sends {k}: {v}" for k, v in provider.table.headers.items())]
    )


def status_of(info: ProviderInfo) -> tuple[str, Style]:
    if not info.enabled:
        return "disabled", MUTED
    if not info.base_url:
        return "✗ no URL", BAD
    if info.needs_key:
        return "! signed out" if info.auth == "oauth" else "! key missing", WARNING
    return f"✓ {info.account or 'ready'}", GOOD


def host_label(info: ProviderInfo) -> str:
    return (info.base_url or "").partition("://")[2].partition("/")[0]
