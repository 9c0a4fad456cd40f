"""Long pastes and attachments, which a draft shows as tags, and the prompt history."""

import re
import threading
from collections import deque
from itertools import accumulate
from pathlib import Path

import msgspec

from toh_cli.config.settings import looks_like_key
from toh_cli.core import paths
from toh_cli.core.commands import COMMAND_LINE
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Image, Note, Text, UserMessage, UserPart
from toh_cli.core.storage import PRIVATE, Versioned, locked, read_document, write_atomically
from toh_cli.core.text import one_line, plural, well_formed

TAG = re.compile(r"\[(?:Paste|Image|File) \d+: [^\[\]\n]*\]")
_ATTACHMENT_TAG = re.compile(r" ?\[(?:Image|File) \d+: [^\[\]\n]*\]")
_MAX_PASTE_LINES, _MAX_PASTE_LENGTH = 10, 2000  # Of a paste that is shown as it is.
_MAX_EDITABLE_LENGTH = 10_000
_MAX_NAME_LENGTH = 40

_VERSION = 1
_MAX_PROMPTS = 500
_MAX_PROMPT_LENGTH, _MAX_HISTORY_LENGTH = 100_000, 500_000  # Of all but the newest.


class PasteStore:
    def __init__(self) -> None:
        self._pastes: dict[str, str] = {}
        self._attachments: dict[str, UserPart] = {}

    def fold(self, text: str) -> str:
        """`text` if it is short, else a tag for it."""
        if len(text.splitlines()) <= _MAX_PASTE_LINES and len(text) <= _MAX_PASTE_LENGTH:
            return text
        return self.tag_for(text)

    def tag_for(self, text: str) -> str:
        lines = len(text.splitlines())
        tag = self._tag("Paste", plural(lines, "line") if lines > 1 else plural(len(text), "character"))
        self._pastes[tag] = text
        return tag

    def fold_if_huge(self, prompt: str) -> str:
        """An earlier prompt stays editable, unless it is so long that it would slow the editor."""
        if len(prompt) <= _MAX_EDITABLE_LENGTH:
            return prompt
        call = re.fullmatch(COMMAND_LINE, prompt)
        return f"/{call[1]} {self.fold(call[2])}" if call and call[2] else self.fold(prompt)

    def attach(self, part: Image | Note) -> str:
        tag = self._tag("Image" if isinstance(part, Image) else "File", _name_of(part))
        self._attachments[tag] = part
        return tag

    def draft_of(self, message: UserMessage, *, as_paste: bool = False) -> str:
        """A draft that sends `message` again. Unless `as_paste`, files named with `@` are read anew."""
        text = _ATTACHMENT_TAG.sub("", message.text).strip()
        text = text if message.text.startswith("/") else _as_prompt(text)
        text = self.tag_for(text) if as_paste and text else self.fold_if_huge(text)
        tags = [
            self.attach(part)
            for part in message.content
            if not isinstance(part, Text)
            and (name := _name_of(part))
            and not re.search(f"@[\"']?{re.escape(name)}", text)
        ]
        return " ".join(filter(None, (text, *tags)))

    def unfold(self, draft: str) -> str:
        """The draft with its pastes in place. An attachment's tag stays, as its name in the prompt."""
        text = TAG.sub(lambda tag: self._pastes.get(tag[0], tag[0]), draft)
        return _as_prompt(text) if TAG.match(draft) else text

    def attached_to(self, draft: str) -> list[UserPart]:
        return [
            self._attachments[tag] for tag in dict.fromkeys(TAG.findall(draft)) if tag in self._attachments
        ]

    def _tag(self, kind: str, name: str) -> str:
        number = len(self._pastes if kind == "Paste" else self._attachments) + 1
        return f"[{kind} {number}: {one_line(re.sub(r'[][]', '', name), _MAX_NAME_LENGTH)}]"


def _as_prompt(text: str) -> str:
    """So that it does not run as a command, as a README that starts with `![badge]` would."""
    return f" {text}" if text.startswith(("!", "/")) else text


def _name_of(part: Image | Note) -> str:
    """Empty for a note that only the model sees."""
    return part.name if isinstance(part, Image) else part.label.rpartition(" (")[0]


class _HistoryFile(Versioned):
    prompts: list[str]


class History:
    """A folder's earlier prompts. If not `stored`, what is added lasts only as long as the program."""

    def __init__(self, folder: Path, *, stored: bool = True) -> None:
        self._path = paths.data_dir() / "history" / f"{paths.name_for(folder)}.json"
        self._stored = stored
        self._prompts: list[str] | None = None
        self._unsaved: deque[str] = deque()
        self._saving = threading.Lock()
        self._back = 0  # How many steps from the draft the editor is.
        self._edits: dict[int, str] = {}  # What the editor held at each place that it has left.

    @property
    def prompts(self) -> list[str]:
        """Oldest first."""
        if self._prompts is None:
            try:
                self._prompts = self._read()
            except TohError:  # Reported when there is something to save.
                self._prompts = []
        return self._prompts

    def step(self, back: int, shown: str) -> str | None:
        """What to show in place of `shown` after `back` steps into the past, or None at either end."""
        if not 0 <= self._back + back <= len(self.prompts):
            return None
        self._edits[self._back] = shown
        self._back += back
        return self._edits[self._back] if self._back in self._edits else self.prompts[-self._back]

    def leave(self) -> str:
        """Stop browsing. Gives the draft that browsing had set aside, if any."""
        draft = self._edits[0] if self._back else ""
        self._back, self._edits = 0, {}
        return draft

    def add(self, prompt: str) -> bool:
        """Returns whether there is now something to `save`."""
        if (prompt := well_formed(prompt)).strip():
            self._prompts = _appended(self.prompts, prompt)
            if self._stored and _should_store(prompt):
                self._unsaved.append(prompt)
                return True
        return False

    def save(self) -> None:
        """Add the new prompts to the file, which other runs share. It waits for a lock, so use a thread."""
        with self._saving:
            if self._unsaved:
                with locked(self._path):
                    prompts = self._read()
                    while self._unsaved:
                        prompts = _appended(prompts, self._unsaved.popleft())
                    write_atomically(
                        self._path, msgspec.json.encode(_HistoryFile(_VERSION, prompts)), PRIVATE
                    )

    def _read(self) -> list[str]:
        try:
            stored = read_document(self._path, _HistoryFile, _VERSION)
        except (OSError, ValueError):
            return []
        return stored.prompts if stored else []


def _should_store(prompt: str) -> bool:
    """Not a key typed in the wrong place, nor a bare command: the next run's first ↑ would be /quit."""
    name, *arguments = prompt.split(maxsplit=1)
    if name.startswith("/") and (name == "/login" or not arguments):
        return False
    return bool(arguments) or not looks_like_key(name)


def _appended(prompts: list[str], newest: str) -> list[str]:
    """A huge prompt lasts only until the next, rather than crowding out all before it."""
    earlier = [
        each for each in prompts[1 - _MAX_PROMPTS :] if each != newest and len(each) <= _MAX_PROMPT_LENGTH
    ]
    kept = sum(size <= _MAX_HISTORY_LENGTH for size in accumulate(map(len, reversed(earlier))))
    return [*earlier[len(earlier) - kept :], newest]
