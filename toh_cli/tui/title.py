"""Gives the chat's session its title, and saves it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

from toh_cli.agent.agent import Agent
from toh_cli.core.errors import TohError
from toh_cli.core.messages import UserMessage
from toh_cli.core.text import one_line
from toh_cli.sessions import store
from toh_cli.sessions.session import TITLE_WIDTH
from toh_cli.tui.status import Status
from toh_cli.tui.tasks import Tasks

_TITLE_INSTRUCTION = (
    "Write a title of at most six words for a conversation that begins with the message below, in that "
    "message's language. Do not answer the message. Reply with the title alone."
)
_MAX_TITLE_PROMPT_LENGTH, _MAX_TITLE_TOKENS = 2000, 60


class Title:
    """The title of the current session: the user's, or one that the model writes after a turn."""

    def __init__(
        self, agent: Agent, status: Status, tasks: Tasks, redraw: Callable[[], None], *, is_stored: bool
    ) -> None:
        self._agent, self._status, self._tasks, self._redraw = agent, status, tasks, redraw
        self._session = agent.session
        self._should_generate = is_stored and not self._session.is_stored
        self._unsaved = ""  # A session can be named before there is anything of it on disk.
        self._saving = asyncio.Lock()
        status.title = store.find_session(self._session.id).title if self._session.is_stored else ""

    async def set(self, title: str) -> None:
        self._status.title = title = one_line(self._agent.redactor.redact(title), TITLE_WIDTH)
        self._should_generate = False
        self._redraw()
        await self._save(title)

    async def after_turn(self, succeeded: bool) -> None:
        await self._save()
        if succeeded and self._should_generate and self._agent.settings.chat.titles:
            self._should_generate = False
            self._tasks.start(self._generate())

    async def _save(self, title: str = "") -> None:
        async with self._saving:
            self._unsaved = title or self._unsaved
            if self._unsaved and self._session.is_stored:
                await asyncio.to_thread(store.rename_session, self._session, self._unsaved)
                self._unsaved = ""

    async def _generate(self) -> None:
        prompts = (message.text for message in self._session.context if isinstance(message, UserMessage))
        prompt = next(filter(None, prompts), "")[:_MAX_TITLE_PROMPT_LENGTH]
        with suppress(TohError):  # The start of the prompt, which the log keeps, is a fair title too.
            reply = await self._agent.generate_text(_TITLE_INSTRUCTION, prompt, max_tokens=_MAX_TITLE_TOKENS)
            title = reply.partition("\n")[0].strip("\"'“”#*. ")
            if title and self._session is self._agent.session and not self._status.title:
                await self.set(title)
