"""Getting to a model that works: the first run, `/login`, `/model` and importing providers."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec.structs import replace

from toh_cli.config.settings import looks_like_key
from toh_cli.core.errors import TohError
from toh_cli.core.text import plural
from toh_cli.manage import setup as flow
from toh_cli.manage.import_sources import PROGRAMS
from toh_cli.manage.importing import ImportPlan, PlannedProvider, apply_import, plan_import
from toh_cli.manage.models import ListedModel, ProviderInfo, list_providers, model_named
from toh_cli.providers.auth import usable_providers
from toh_cli.providers.presets import FIRST_RUN, PRESETS, VENDOR_ALIASES
from toh_cli.render.rows import BAD, GOOD, MUTED, WARNING
from toh_cli.render.setup import planned_key
from toh_cli.tui.chat import Chat, preflight_error
from toh_cli.tui.commands.models import ModelPicker, PickerAction, current_model, switch_model
from toh_cli.tui.dialogs import Body, Pager
from toh_cli.tui.drawing import Listing, TextBlock
from toh_cli.tui.pickers import Option, Picker
from toh_cli.tui.setup_screen import ChatPrompter, Item, Outcome, Page, done, problem, run_page, warning

_POPULAR = tuple(FIRST_RUN.values())
_PROGRAM_NAMES = {
    "claude-code": "Claude Code",
    "codex": "Codex",
    "opencode": "OpenCode",
    "cc-switch": "CC Switch",
}
_FILE = "file"
_MODEL_KEYS: dict[str, PickerAction] = {
    "enter": "choose",
    "ctrl+s": "set default",
    "ctrl+e": "edit",
    "tab": "all providers",
}


async def setup(chat: Chat, _: str) -> None:
    """A chosen model that lacks only its key is asked for just that."""
    await chat.view.typing_pause()
    not_ready, is_done, message = preflight_error(chat.agent), False, None
    if not_ready and not_ready.reason == "MISSING_CREDENTIAL":
        try:
            is_done = await _log_in(chat, chat.agent.selection.provider)
        except TohError as error:
            message = problem(error)
    if not is_done:
        await _connect(chat, _first_run_page if not_ready else connect_page, message)
    if preflight_error(chat.agent):
        chat.note(warning("No model is ready yet.", "/setup connects one."))


async def login(chat: Chat, id: str) -> None:
    await (_log_in(chat, id) if id else _connect(chat, connect_page))


async def model(chat: Chat, typed: str) -> None:
    settings = chat.agent.settings
    if not (usable := usable_providers(settings)):
        await setup(chat, "")
        return
    picker = ModelPicker(chat, "Model", _MODEL_KEYS, query=typed)
    if not (chosen := (model_named(settings, typed) if typed else None) or await picker.pick()):
        return
    is_usable = any(each.id == chosen.provider for each in usable)
    if provider := chosen.provider if is_usable else await flow.connect(ChatPrompter(chat), chosen.provider):
        await switch_model(
            chat, ListedModel(provider, chosen.model), as_default=picker.action == "set default"
        )


async def _log_in(chat: Chat, id: str) -> bool:
    """Goes on to the choice of a model, unless the chat now has one that works."""
    had_model, as_default = bool(current_model(chat)), flow.lacks_default(chat.agent.settings)
    ready = await flow.authenticate(ChatPrompter(chat), id)
    if ready and (not had_model or preflight_error(chat.agent)):
        await _start_with(chat, ready, as_default=as_default)
    return ready is not None


async def _connect(chat: Chat, page: Callable[[Chat], Page], message: Outcome | None = None) -> None:
    as_default = flow.lacks_default(chat.agent.settings)
    if provider := await run_page(chat, partial(page, chat), message):
        await _start_with(chat, str(provider), as_default=as_default)


async def _start_with(chat: Chat, provider: str, *, as_default: bool) -> None:
    picker = ModelPicker(chat, f"Choose a model of {provider}", {"enter": "choose"}, provider=provider)
    if chosen := await picker.pick():
        await switch_model(chat, chosen, as_default=as_default)


def connect_page(chat: Chat, title: str = "Choose a provider") -> Page:
    """It ends with the id of a provider that is ready."""
    prompter = ChatPrompter(chat)
    known = {info.id: info for info in list_providers(chat.agent.settings, every_preset=True)}
    touched = [id for id, info in known.items() if info.configured or info.has_secret]
    first = dict.fromkeys((*_POPULAR, *touched))

    def item(id: str, group: str) -> Item:
        names = [id, *(alias for alias, vendor in VENDOR_ALIASES.items() if vendor == id)]
        if id in _POPULAR:  # People know these by their models' names.
            names.append(PRESETS[id].default_model.partition("-")[0])
        plain = provider_item(known[id], partial(flow.connect, prompter, id))
        # One that the user has not touched says nothing of its key.
        return replace(plain, group=group, keywords=" ".join(names), note=plain.note if id in touched else "")

    def as_url(typed: str) -> list[Item]:
        return (
            [Item(partial(flow.add_at_url, prompter, typed), "Use this URL", typed)] if ":" in typed else []
        )

    own = partial(Item, group="Your own")
    items = [
        *(item(id, "") for id in first),
        own(partial(flow.add_at_url, prompter), "Paste a URL", "Any compatible endpoint"),
        own(
            partial(flow.add_local_server, prompter),
            "Find a local server",
            "Ollama, LM Studio, llama.cpp, vLLM",
        ),
        own(partial(import_providers, chat), "Import", "From Claude Code, Codex and others"),
        *(item(id, "More providers") for id in known if id not in first),
    ]
    return Page(title, items, extra=as_url, ends_at=lambda result: isinstance(result, str))


def _first_run_page(chat: Chat) -> Page:
    """It opens by itself, so what is typed into it can be meant for the model."""

    async def submit(typed: str) -> None:
        chat.submit(typed, follow_up=True)

    def extra(typed: str) -> Sequence[Item]:
        if typed.startswith("/") and chat.commands.get(typed[1:]) is chat.commands.get("quit"):
            return [Item(partial(submit, typed), typed, "Leave toh")]
        is_prompt = " " in typed and not typed.startswith(("/", "!")) and not looks_like_key(typed)
        return [Item(partial(submit, typed), "Keep this as my prompt")] if is_prompt else page.extra(typed)

    page, not_ready = connect_page(chat), preflight_error(chat.agent)
    kept = " Your prompt is sent once it has one." if chat.agent.queued else ""
    need = TextBlock(f"toh needs a model to work with.{kept}", MUTED)
    intro = problem(not_ready) if not_ready and not_ready.reason != "NO_MODEL" else need
    return page._replace(intro=intro, escape="not now", extra=extra)


def provider_item(info: ProviderInfo, run: Callable[[], Awaitable[object]]) -> Item:
    if not info.enabled:
        note, style = "disabled", MUTED
    elif not info.base_url:
        note, style = "✗ no URL", BAD
    elif info.needs_key:
        note, style = "! signed out" if info.auth == "oauth" else "! key missing", WARNING
    else:
        note, style = f"✓ {info.account or 'ready'}", GOOD
    host = (info.base_url or "").partition("://")[2].partition("/")[0]
    return Item(run, info.name, host, note, keywords=info.id, note_style=style)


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
        path = await ChatPrompter(chat).text("The file to import", (), str, placeholder="~/providers.json")
        if not path:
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
    chat.note(done(f"Imported {count}.", *notes))
    best = min(plan.providers, key=lambda each: each.lacks_key and each.draft.provider.id not in keys)
    return best.draft.provider.id


def _preview(planned: PlannedProvider) -> str:
    provider = planned.draft.provider
    models = [plural(len(provider.table.models), "model")] if provider.table.models else []
    facts = " · ".join([provider.api, f"key {planned_key(planned)[0]}", *models])
    return "\n".join(
        [provider.unchecked_url, facts, *(f"sends {k}: {v}" for k, v in provider.table.headers.items())]
    )
