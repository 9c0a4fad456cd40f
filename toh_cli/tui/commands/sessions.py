"""Commands that start, resume, move, name and export sessions."""

import asyncio
import os
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

from toh_cli.core.errors import TohError
from toh_cli.core.messages import AssistantMessage, Message, UserMessage
from toh_cli.core.options import Options
from toh_cli.core.paths import working_folder
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import one_line, plural
from toh_cli.render.export import save_export
from toh_cli.render.history import last_exchange, recent_messages
from toh_cli.render.markdown import AnswerBlock
from toh_cli.render.notices import NoticeBlock, PromptBlock
from toh_cli.render.rows import Row, rows_of
from toh_cli.sessions import store
from toh_cli.sessions.store import SessionInfo, search_sessions
from toh_cli.tui import ChatStart, Handover
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import TextPrompt
from toh_cli.tui.drawing import TextBlock
from toh_cli.tui.pickers import Option, Picker

_MAX_PROMPT_PREVIEW, _MAX_REPLY_PREVIEW = 140, 1500  # Characters.
_SEARCH_DELAY = 0.15
_MIN_SEARCH_LENGTH = 3
_AGES = ((86_400 * 365, "y"), (86_400 * 30, "mo"), (86_400, "d"), (3600, "h"), (60, "m"))


async def new(chat: Chat, _: str) -> None:
    await chat.switch_to(store.new_session(chat.root, chat.is_stored))


async def resume(chat: Chat, query: str, *, as_at_start: bool = False) -> None:
    everywhere = await asyncio.to_thread(store.list_sessions)
    others = [info for info in everywhere if info.id != chat.agent.session.id]
    if not others:
        chat.flash("There is no other session to resume")
        return
    named = next((info for info in others if info.id == query), None)
    if as_at_start:  # What was typed while it loaded is the start of a search, and no prompt.
        chat.restore_queue()
        query, chat.view.draft = " ".join(chat.view.draft.split()), ""
    if info := named or await chat.view.open(SessionPicker(chat, others, query)):
        session = await asyncio.to_thread(store.open_session, info.id, chat.root, chat.is_stored)
        await chat.switch_to(session, as_at_start=as_at_start)
        if notice := store.notice_of_move(session, chat.root):
            chat.note(NoticeBlock(notice, "!"))


class SessionPicker(Picker[SessionInfo]):
    """Titles are searched at once, and then the messages, which means reading every log."""

    def __init__(self, chat: Chat, sessions: Sequence[SessionInfo], query: str) -> None:
        self._tasks, self._here = chat.tasks, str(chat.root)
        self._sessions = sorted(sessions, key=lambda info: info.folder != self._here)
        self._search: asyncio.Task[None] | None = None
        self._redactor = chat.agent.redactor
        options, preview = self._options_with({}), lru_cache(maxsize=16)(partial(_preview, self._redactor))
        super().__init__("Resume a session", options, query=query, preview=preview)
        self.typed(query)
        self.answer.add_done_callback(lambda _: self._stop_search())

    def typed(self, text: str) -> None:
        super().typed(text)
        self._stop_search()
        if len(self.query) >= _MIN_SEARCH_LENGTH:
            self._search = self._tasks.start(self._search_logs(self.query))

    def _stop_search(self) -> None:
        if self._search:
            self._search.cancel()

    async def _search_logs(self, query: str) -> None:
        await asyncio.sleep(_SEARCH_DELAY)
        hits, excerpts = search_sessions(query, self._sessions), {}
        while hit := await asyncio.to_thread(next, hits, None):
            excerpts[hit.session.id] = hit.excerpt
        self.set_options(self._options_with(excerpts), self.pointed)

    def _options_with(self, excerpts: dict[str, str]) -> list[Option[SessionInfo]]:
        return [
            Option(
                info,
                self._redactor.redact(info.title) or "(untitled)",
                detail="" if info.folder == self._here else os.path.basename(info.folder),
                note=_age(info.updated),
                group="This folder" if info.folder == self._here else "Other folders",
                keywords=f"{info.id} {info.model} {excerpts.get(info.id, '')}",
            )
            for info in self._sessions
        ]


def _preview(redactor: Redactor, info: SessionInfo, width: int) -> list[Row]:
    try:
        exchange = last_exchange(store.read_session(info))
    except (TohError, OSError) as error:
        return rows_of([TextBlock(str(error))], width)
    prompt = next((each.text for each in exchange if isinstance(each, UserMessage)), "")
    blocks = [
        PromptBlock(one_line(redactor.redact(prompt), _MAX_PROMPT_PREVIEW)),
        AnswerBlock(redactor.redact(_last_reply(exchange))[:_MAX_REPLY_PREVIEW]),
    ]
    return rows_of(blocks, width)


def _last_reply(messages: Iterable[Message]) -> str:
    replies = [each.text for each in messages if isinstance(each, AssistantMessage) and each.text.strip()]
    return replies[-1] if replies else ""


def _age(moment: float) -> str:
    passed = time.time() - moment
    return next((f"{int(passed // span)}{unit} ago" for span, unit in _AGES if passed >= span), "just now")


async def fork(chat: Chat, title: str) -> None:
    original, old_title = chat.agent.session, chat.status.title
    if not original.context:
        chat.flash("There is nothing to fork yet")
        return
    await chat.switch_to(await asyncio.to_thread(store.fork_session, original, chat.is_stored))
    await chat.title.set(title or f"{old_title or chat.status.title} (fork)")
    how_to_return = f" The original stays as it was: /resume {original.id}" if original.is_stored else ""
    chat.note(f"This is now a fork.{how_to_return}")


async def rename(chat: Chat, title: str) -> None:
    prompt = TextPrompt("Rename this session", text=chat.status.title)
    if named := title or await chat.view.open(prompt):
        await chat.title.set(named)


async def copy(chat: Chat, which: str) -> None:
    if not (reply := _last_reply(recent_messages(chat.agent.session))):
        chat.flash("There is no reply to copy yet")
    elif text := await _code_block(chat, reply, which) if which else reply:
        chat.view.copy(text)


async def _code_block(chat: Chat, reply: str, which: str) -> str | None:
    """The one of that number, or for `code` the one that the user picks."""
    from markdown_it import MarkdownIt

    blocks = (each for each in MarkdownIt().parse(reply) if each.type in ("fence", "code_block"))
    options = {
        str(number): Option(code, f"{number}  {code}", note=block.info, keywords=code)
        for number, block in enumerate((each for each in blocks if each.content.strip()), 1)
        if (code := block.content.removesuffix("\n"))
    }
    if which == "code" and len(options) > 1:
        picker = Picker(
            "Copy a code block",
            [*options.values()],
            preview=lambda code, width: rows_of([TextBlock(code[:_MAX_REPLY_PREVIEW])], width),
        )
        return await chat.view.open(picker)
    if option := options.get("1" if which == "code" else which):
        return option.value
    hint = "/copy takes the whole reply, /copy N its Nth code block, and /copy code lets you pick one."
    raise TohError("USAGE", f"The last reply has {plural(len(options), 'code block')}.", hint)


async def export(chat: Chat, name: str) -> None:
    session = chat.agent.session
    if not session.context:
        chat.flash("There is nothing to export yet")
        return
    name = name.strip("\"'") or f"toh-{session.id}.md"
    path = chat.root / os.path.expanduser(name)
    if not path.is_file() or await chat.confirm("Export", [f"{name} exists."], "Replace it"):
        await asyncio.to_thread(save_export, session, path, chat.agent.redactor)
        chat.note(f"Exported to {name}")


async def worktree(chat: Chat, typed: str) -> None:
    """The chat closes and opens again there, with the same conversation."""
    from toh_cli.sessions.worktree import Worktree

    agent, current = chat.agent, chat.start.worktree.name if chat.start.worktree else ""
    name = typed or await _choose_worktree(chat, current)
    if name is None or name == current:
        return
    if running := sum(job.is_running for job in agent.jobs()):
        body = [f"That stops {plural(running, 'job')} running here."]
        if not await chat.confirm("Move to another checkout?", body, "Move"):
            return
    opened = await asyncio.to_thread(Worktree.open, working_folder(), name) if name else None
    options = _options_now(chat) | Options(cwd=opened.folder if opened else working_folder())
    check, queued = agent.options.get("check"), agent.clear_queue()
    handover = Handover(agent.mode, check, queued, chat.view.draft, chat.pastes)
    chat.next_start = ChatStart(options, agent.session, handover=handover, worktree=opened)
    chat.view.leave()


def _options_now(chat: Chat) -> Options:
    """Those of the start, as commands have changed them since."""
    agent = chat.agent
    allowed = (rule for rule in agent.rules() if rule.effect == "allow")
    options = agent.options | Options(
        provider=None,
        check=None,
        add_dir=[folder for folder in agent.added_dirs if folder.is_dir()],
        allow=[rule.text for rule in allowed if rule.source in ("flag", "session")],
    )
    if agent.mode != "plan":
        options["mode"] = agent.mode
    if chat.status.footer.model:
        options |= Options(model=agent.selection.reference, thinking=agent.selection.thinking)
    return options


async def _choose_worktree(chat: Chat, current: str) -> str | None:
    """Empty for the folder that toh began in."""
    from toh_cli.sessions.worktree import list_worktrees

    if names := list_worktrees(chat.agent.cwd):
        options: list[Option[str | bool]] = [
            Option("", "The main checkout", current=not current),
            *(Option[str | bool](name, name, f"toh/{name}", current=name == current) for name in names),
            Option(True, "A new worktree…"),
        ]
        if not isinstance(chosen := await chat.view.open(Picker("Work in", options)), bool):
            return chosen
    return await chat.view.open(TextPrompt("Name the new worktree")) or None
