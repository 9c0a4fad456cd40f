"""Commands about the screen and the draft."""

import asyncio

from toh_cli.config.editing import editing_settings
from toh_cli.core.errors import TohError
from toh_cli.render.feed import blocks_of
from toh_cli.tui import THEME_NAMES
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Dialog, Field, Pager, TextPrompt
from toh_cli.tui.document import MAX_MATCHES
from toh_cli.tui.drafts import TAG
from toh_cli.tui.drawing import Listing
from toh_cli.tui.external import edit_text, print_and_wait
from toh_cli.tui.pickers import Option, Picker, named_options
from toh_cli.tui.transcript import Transcript

SHORTCUTS = {
    "Writing": {
        "Enter": "Send. During a turn, steer it at its next step",
        "Alt+Enter": "Queue a follow-up for after the turn (also Tab)",
        "Ctrl+J": "New line (also \\ then Enter, or in some terminals Shift+Enter)",
        "↑ ↓": "Earlier prompts",
        "Alt+↑": "Edit the queued messages",
        "/ @ !": "A command, a file, a shell command",
        "Ctrl+V": "Attach the clipboard's image",
        "Ctrl+G": "Write in $EDITOR",
        "Ctrl+_": "Undo typing",
    },
    "Steering": {
        "Esc": "Interrupt",
        "Esc Esc": "Go back to an earlier prompt",
        "Ctrl+B": "Move the running command to the background (also /bg)",
        "Shift+Tab": "Next mode",
        "Ctrl+R": "Retry after an error; else search earlier prompts",
        "Ctrl+P": "Command palette",
        "F5": "Refresh the model catalog",
        "Ctrl+C": "Clear the draft, interrupt, or twice to quit",
        "Ctrl+D": "Quit, with an empty draft",
        "Ctrl+Z": "Suspend",
    },
    "Reading": {
        "PgUp PgDn": "Scroll; Shift+↑ and Shift+↓ by a line",
        "Ctrl+Home": "To the start; Ctrl+End to the end",
        "Ctrl+O": "Expand or collapse reasoning, output and diffs",
        "Ctrl+F": "Find",
        "Drag": "Select and copy",
    },
}
_ENHANCE_PROMPT = (
    "Rewrite the prompt below for a coding agent, so that its goal, its limits and how to tell that it is "
    "done are clear. Keep its language, its meaning, and every name, path, @mention and [bracketed tag] as "
    "they are. Invent no requirements. Do not carry it out. Reply with the rewritten prompt alone."
)
_MAX_ENHANCE_TOKENS = 2000


class FindBar(Dialog[None]):
    def __init__(self, transcript: Transcript, query: str) -> None:
        super().__init__("Find")
        self.field = Field(query, "Text in the conversation")
        self.hints = {"Enter ↑": "earlier", "↓": "later", "Esc": "close"}
        self.bind_steps("up", "down", self._step)
        self.keys["enter"] = self.keys["ctrl+f"] = self.keys["up"]
        self._transcript = transcript
        self.typed(query)

    def typed(self, text: str) -> None:
        count = self._transcript.find(text)
        number = f"{count}+" if count == MAX_MATCHES else count
        matches = {0: "no match", 1: "1 match"}.get(count, f"{number} matches")
        self.title = f"Find: {matches}" if text else "Find"

    def _step(self, step: int) -> None:
        self._transcript.find_next(backwards=step < 0)


async def find(chat: Chat, query: str) -> None:
    await chat.view.open(FindBar(chat.view.transcript, query))
    chat.view.transcript.find("")


async def expand(chat: Chat, _: str) -> None:
    chat.view.transcript.toggle_expanded()


async def print_transcript(chat: Chat, _: str) -> None:
    blocks = blocks_of([*chat.agent.session.transcript()])
    with chat.view.suspended():
        await print_and_wait(blocks)


async def theme(chat: Chat, typed: str) -> None:
    view, before = chat.view, chat.view.theme_name

    def apply(name: str) -> None:
        view.theme_name = name

    options = named_options(dict.fromkeys(THEME_NAMES, "") | {"auto": "the terminal's own colours"}, before)
    name = typed or await view.open(Picker("Theme", options, on_point=apply))
    apply(name or before)
    if name:
        await asyncio.to_thread(_save_setting, "theme", name)


async def mouse(chat: Chat, _: str) -> None:
    chat.view.captures_mouse = captures = not chat.view.captures_mouse
    await asyncio.to_thread(_save_setting, "mouse", captures)
    chat.flash("Mouse capture is on" if captures else "Mouse capture is off")


def _save_setting(name: str, value: object) -> None:
    with editing_settings() as document:
        document.setdefault("chat", {})[name] = value


async def palette(chat: Chat, _: str) -> None:
    options = [
        Option(command, f"/{command.name}", command.summary, keywords=" ".join(command.aliases))
        for command in chat.commands
        if command.name != "palette"
    ]
    command = await chat.view.open(Picker("Commands", options))
    if command and command.argument.startswith("<"):
        chat.view.draft = f"/{command.name} {chat.view.draft}"
    elif command:
        chat.submit(f"/{command.name}")


async def keys(chat: Chat, _: str) -> None:
    await chat.view.open(Pager("Keys", _key_listings()))


async def help(chat: Chat, _: str) -> None:
    entries = [(command.usage, command.summary) for command in chat.commands]
    await chat.view.open(Pager("Help", [Listing(entries, "Commands"), *_key_listings()]))


def _key_listings() -> list[Listing]:
    return [Listing(list(descriptions.items()), heading) for heading, descriptions in SHORTCUTS.items()]


async def quit(chat: Chat, _: str) -> None:
    chat.view.leave()


async def enhance(chat: Chat, typed: str) -> None:
    """Rewrites what follows the command or, from the palette, the draft. The result is only a draft."""
    view, draft = chat.view, chat.view.draft
    original = typed or draft or await view.open(TextPrompt("Enhance", placeholder="A rough prompt"))
    if not original:
        return
    chat.remember(original)
    max_tokens = _MAX_ENHANCE_TOKENS + len(original)
    request = chat.agent.generate_text(_ENHANCE_PROMPT, original, max_tokens=max_tokens)
    if (better := await chat.wait("Rewriting the prompt", request)) == "":
        raise TohError("EMPTY_RESPONSE", "The model gave no rewritten prompt.")
    if view.draft == original:
        view.draft = ""
    if better is None:
        chat.restore_drafts(original)
    else:
        lost_tags = [tag for tag in TAG.findall(original) if tag not in better]
        chat.restore_drafts(" ".join([better, *lost_tags]))
        chat.flash("Rewritten; your own words are under ↑")


async def history(chat: Chat, query: str) -> None:
    options = [Option(text, text[:200], keywords=text) for text in reversed(chat.history.prompts)]
    if prompt := await chat.view.open(Picker("Earlier prompts", options, query=query)):
        chat.remember(chat.view.draft)
        chat.view.draft = chat.pastes.fold_if_huge(prompt)


async def editor(chat: Chat, _: str) -> None:
    view, pastes = chat.view, chat.pastes
    with view.suspended():
        edited = await edit_text(pastes.unfold(view.draft), chat.agent.redactor.environment())
    view.draft = pastes.fold_if_huge(edited)
