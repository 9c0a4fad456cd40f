"""The questions that the chat asks by itself: approvals, project trust, and the offer of `auto`."""

import asyncio
from functools import partial
from pathlib import Path

from toh_cli.config.project import ChatMode, save_chat_mode, saved_chat_mode, settings_choose_mode
from toh_cli.config.trust import TrustItem, asks_by_file, trust
from toh_cli.core.events import ApprovalRequest, ApprovalResponse
from toh_cli.core.paths import repository_root, short_path
from toh_cli.core.text import visible
from toh_cli.render.approval import ApprovalBlock, ApprovalChoice, choices_for, feedback_in
from toh_cli.tools.permissions.rules import parse_rule
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Body, MenuItem, TextPrompt
from toh_cli.tui.drawing import Listing
from toh_cli.tui.question import Question

_AUTO_OFFER = (
    "In auto mode toh edits files and runs commands without asking. Commands run in a sandbox, with no "
    "network and no writes outside the project, and /undo takes back a turn's changes."
)


async def ask_approval(chat: Chat, approval: ApprovalRequest) -> ApprovalResponse:
    view = chat.view
    view.ring(f"Approval needed: {approval.subject}")
    await view.typing_pause()
    while choice := await view.open(_approval_question(chat, approval)):
        if choice.response:
            return choice.response
        title, body = "Always allow, in this project", [ApprovalBlock(approval)]
        if rule := await view.open(TextPrompt(title, body, text=approval.rule, check=parse_rule)):
            return ApprovalResponse(allow=True, rule=rule)
    return ApprovalResponse(allow=False, cancel=True)


def _approval_question(chat: Chat, approval: ApprovalRequest) -> Question[ApprovalChoice]:
    items = [MenuItem(choice.key, choice.label, choice) for choice in choices_for(approval)]
    body = [ApprovalBlock(approval)]
    if approval.kind == "question":  # It has no call to refuse, so a draft is no answer to it.
        question = Question("Question", body, items, default=len(items) - 1)
    else:
        question = Question("Approval", body, items, answer_with=partial(_refuse_with, chat))
    question.hints["Esc"] = "interrupt the turn"
    return question


def _refuse_with(chat: Chat, draft: str) -> ApprovalChoice:
    feedback = feedback_in(words_of(chat, draft))
    return ApprovalChoice("n", "No", ApprovalResponse(allow=False, feedback=feedback))


def words_of(chat: Chat, draft: str) -> str:
    """A draft as an answer. One with files is also sent, since only a message can carry those."""
    pastes = chat.state.pastes
    if pastes.attached_to(draft) or " @" in f" {draft}":
        chat.submit(draft)
    return pastes.unfold(draft)


async def ask_trust(chat: Chat, request: list[TrustItem]) -> None:
    root = chat.state.root
    files = [
        Listing([("•", visible(ask)) for ask in asks], visible(f"{short_path(path, root)} would:"), gap=False)
        for path, asks in asks_by_file(request).items()
    ]
    body: Body = [*files, "Trust it only if you trust whoever wrote it. toh asks again when it changes."]
    items = [MenuItem("y", "Trust it", True), MenuItem("n", "Ignore it for now", False)]
    await chat.view.typing_pause()
    if await chat.view.open(Question("Trust these settings?", body, items, default=1)):
        await asyncio.to_thread(trust, root, request)
        chat.agent.apply_settings()
        apply_saved_mode(chat)
    else:
        chat.note("Those settings are ignored. /trust asks again.")


def apply_saved_mode(chat: Chat) -> None:
    repository = _repository_without_mode(chat)
    if repository and saved_chat_mode(repository) == "auto" and chat.agent.mode != "plan":
        chat.agent.mode = "auto"


async def offer_auto(chat: Chat) -> None:
    """Ask once for each repository. This waits until the chat is idle, and nothing waits for it."""
    agent, repository = chat.agent, _repository_without_mode(chat)
    if not repository or saved_chat_mode(repository) or agent.options.get("no_tools"):
        return
    if Path.home().resolve().is_relative_to(agent.cwd):  # There `auto` asks as `ask` does.
        return
    await agent.wait_until_idle()
    if not await asyncio.to_thread(_has_sandbox, agent.cwd):
        return
    await chat.view.typing_pause()
    while agent.is_busy:
        await agent.wait_until_idle()
        await chat.view.typing_pause()
    if agent.mode != "ask" or not _repository_without_mode(chat):  # The user has chosen meanwhile.
        return
    # After a reply, "yes" and "no" may well be meant for the model.
    yes, no = ("auto", "ask") if agent.session.context else ("y", "n")
    items: list[MenuItem[ChatMode]] = [
        MenuItem(yes, "Yes, use auto mode in this project", "auto"),
        MenuItem(no, "No, ask before each edit and command", "ask"),
    ]
    question = Question("Work without asking?", [_AUTO_OFFER], items, is_optional=True)
    question.hints["Esc"] = "not now"
    if mode := await chat.view.open(question):
        agent.mode = mode
        chat.refresh()
        await asyncio.to_thread(save_chat_mode, repository, mode)
        chat.note(f"Chats in this project now start in {mode} mode. /permissions takes that back.")


def _repository_without_mode(chat: Chat) -> Path | None:
    """The chat's repository, if it has one and neither a flag nor a setting chooses the mode."""
    agent = chat.agent
    if agent.options.get("mode") or not (repository := repository_root(agent.cwd)):
        return None
    return None if settings_choose_mode(agent.cwd) else repository


def _has_sandbox(folder: Path) -> bool:
    from toh_cli.tools.sandbox import sandbox_status

    return sandbox_status(folder)[0]
