"""Builds the agent and its chat, and asks what a start needs to know."""

import asyncio
from contextlib import suppress
from functools import partial

from toh_cli.agent.agent import Agent
from toh_cli.config.project import REVIEW_TRUST, trust_request
from toh_cli.core.errors import TohError
from toh_cli.core.events import ApprovalRequest, ApprovalResponse
from toh_cli.core.messages import UserMessage
from toh_cli.core.questions import Answers, PlanRequest, PlanResponse, QuestionRequest
from toh_cli.providers.catalog import daily_reminder
from toh_cli.render.notices import NoticeBlock
from toh_cli.render.setup import InventorySummary
from toh_cli.tui import ChatStart, questions
from toh_cli.tui.chat import Chat, View
from toh_cli.tui.commands import COMMANDS


def create_chat(start: ChatStart, view: View) -> Chat:
    """Raises for a mistake on the command line. Anything else can be fixed inside the chat."""

    async def approve(request: ApprovalRequest) -> ApprovalResponse:
        return await questions.ask_approval(chat, request)

    async def answer(request: QuestionRequest) -> Answers:
        return await questions.ask_questions(chat, request)

    async def review_plan(request: PlanRequest) -> PlanResponse:
        return await questions.ask_about_plan(chat, request)

    agent = Agent(
        **start.options, session=start.session, approve=approve, answer=answer, review_plan=review_plan
    )
    chat = Chat(agent, view, start, COMMANDS)
    questions.apply_saved_mode(chat)
    if handover := start.handover:
        agent.mode = handover.mode
        if handover.check is not None:
            agent.check = handover.check
    return chat


async def begin(chat: Chat) -> None:
    """Queue the questions of the start, and the first prompt behind them. They wait for `chat.ready`."""
    chat.enqueue(partial(_prepare, chat))
    await asyncio.sleep(0)  # It leaves the queue now, so that an early Esc does not clear it away.
    message = UserMessage(tuple(chat.start.prompt))
    draft = chat.pastes.draft_of(message, as_paste=chat.start.is_piped)
    if message.text:
        chat.remember(draft)
        chat.submit(draft)
    elif draft:  # Attachments alone wait for a question.
        chat.restore_drafts(f"{draft} ")
    if handover := chat.start.handover:
        worktree = chat.start.worktree
        chat.note(f"Now in the worktree {worktree.name}." if worktree else "Back in the main checkout.")
        chat.restore_drafts(handover.draft)
        for queued in handover.queued:
            chat.submit(queued, follow_up=True)


async def _prepare(chat: Chat) -> None:
    await chat.ready.wait()
    agent = chat.agent
    if chat.start.with_picker:  # First, since it replaces the transcript and chooses the model.
        from toh_cli.tui.commands.sessions import resume

        try:
            await resume(chat, "", as_at_start=True)
        except TohError as error:
            chat.report(error)
    request = []
    with suppress(TohError):  # The agent has a notice about a broken file.
        request = trust_request(chat.root)
    notices = agent.take_notices()
    if request:
        notices = [notice for notice in notices if notice.hint != REVIEW_TRUST]  # The user now decides that.
        await questions.ask_trust(chat, request)
    chat.refresh()
    if items := agent.inventory():
        chat.view.transcript.add_note(InventorySummary(items))
    for notice in (*notices, *agent.take_notices()):
        chat.note(NoticeBlock(notice.for_chat()))
    chat.mention_other_toh()
    chat.start_servers()
    if not await chat.offer_setup():
        chat.restore_queue()
        return
    if agent.route.price_is_stale and (reminder := daily_reminder("chat")):
        chat.note(NoticeBlock(reminder.for_chat()))
    await agent.run_start_hooks()
    chat.tasks.start(questions.offer_auto(chat))
