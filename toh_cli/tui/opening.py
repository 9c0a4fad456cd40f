"""Builds the agent and the chat after the first frame, and asks what a start needs to know."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from toh_cli.agent.agent import Agent
from toh_cli.config.project import REVIEW_TRUST, trust_request
from toh_cli.core.errors import TohError
from toh_cli.core.events import ApprovalRequest, ApprovalResponse
from toh_cli.core.messages import UserMessage, UserPart
from toh_cli.core.options import Options
from toh_cli.core.questions import Answers, PlanRequest, PlanResponse, QuestionRequest
from toh_cli.providers.catalog import daily_reminder
from toh_cli.render.notices import NoticeBlock
from toh_cli.render.setup import InventorySummary
from toh_cli.sessions.session import Session
from toh_cli.tui.chat import Chat
from toh_cli.tui.commands import COMMANDS
from toh_cli.tui.commands.sessions import resume
from toh_cli.tui.questions import (
    apply_saved_mode,
    ask_about_plan,
    ask_approval,
    ask_questions,
    ask_trust,
    offer_auto,
)
from toh_cli.tui.state import ChatState


def open_chat(options: Options, session: Session, state: ChatState, first: Sequence[UserPart] = ()) -> Chat:
    """Raises for a mistake on the command line. Anything else can be fixed inside the chat."""

    async def approve(request: ApprovalRequest) -> ApprovalResponse:
        return await ask_approval(chat, request)

    async def answer(request: QuestionRequest) -> Answers:
        return await ask_questions(chat, request)

    async def review_plan(request: PlanRequest) -> PlanResponse:
        return await ask_about_plan(chat, request)

    agent = Agent(**options, session=session, approve=approve, answer=answer, review_plan=review_plan)
    chat = Chat(agent, state, COMMANDS)
    apply_saved_mode(chat)
    chat.enqueue(partial(_prepare, chat))
    message = UserMessage(tuple(first))
    draft = state.pastes.draft_of(message)
    if message.text:
        state.remember(draft)
        chat.submit(draft)
    elif draft:  # Attachments alone wait for a question.
        state.restore_drafts(f"{draft} ")
    return chat


async def _prepare(chat: Chat) -> None:
    if chat.state.opens_with_picker:  # First, since it replaces the transcript and chooses the model.
        try:
            await resume(chat, "", as_at_start=True)
        except TohError as error:
            chat.state.report(error)
    request = []
    with suppress(TohError):  # The agent has a notice about a broken file.
        request = trust_request(chat.state.root)
    notices = chat.agent.take_notices()
    if request:
        notices = [notice for notice in notices if notice.hint != REVIEW_TRUST]  # The user now decides that.
        await ask_trust(chat, request)
    chat.refresh()
    if items := chat.agent.inventory():
        chat.view.transcript.add_note(InventorySummary(items))
    for notice in (*notices, *chat.agent.take_notices()):
        chat.note(NoticeBlock(notice.for_chat()))
    chat.mention_other_toh()
    chat.start_servers()
    if await chat.offer_setup():
        if chat.agent.route.price_is_stale and (reminder := daily_reminder("chat")):
            chat.note(NoticeBlock(reminder.for_chat()))
        await chat.agent.run_start_hooks()
        chat.state.tasks.start(offer_auto(chat))
    else:
        chat.restore_queue()
