"""What a tool is, and what it is given for one call."""

from __future__ import annotations

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.errors import ToolError
from toh_cli.core.events import (
    ApprovalKind,
    ApprovalRequest,
    ApprovalResponse,
    Decision,
    Emit,
    ToolCallProgress,
)
from toh_cli.core.messages import Json, Message, ToolCall, ToolResult, ToolSpec, as_text
from toh_cli.core.paths import as_on_disk
from toh_cli.core.text import printable
from toh_cli.tools.output import SAVED_PATH, Capture
from toh_cli.tools.temp_folder import TMP, name_in_tmp

if TYPE_CHECKING:
    from toh_cli.tools.masking import ResultRedactor
    from toh_cli.tools.permissions import Permissions
    from toh_cli.tools.workspace import Workspace

MAX_OUTPUT_BYTES = 48_000  # Of one result.

Arguments = TypeVar("Arguments")
T = TypeVar("T")
ToolKind = Literal["read", "edit", "execute", "search", "fetch", "think", "switch_mode", "other"]


class Conversation(Protocol):
    """What a tool sees of the session."""

    id: str
    context: list[Message]
    seen: dict[str, str]
    partly_seen: dict[Path, tuple[str, set[tuple[int, int]]]]


class ToolContext(Struct, kw_only=True):
    """One call in progress."""

    call: ToolCall
    session: Conversation
    workspace: Workspace
    permissions: Permissions
    emit: Emit
    on_change: Callable[[list[Path]], Awaitable[None]] | None = None
    decisions: dict[str, Decision] = {}  # As in `TurnContext`.
    sees_images: bool = False
    output_limit: int = MAX_OUTPUT_BYTES
    started: float = 0.0  # When it began, plus the time spent waiting for the user.
    is_waiting: bool = False  # Waiting for the user's permission or answer, so nothing has been done yet.
    can_background: bool = True  # False for a command whose exit status is what counts.
    partial_output: str = ""  # What an interrupted call had printed.
    saved_output: Path | None = None  # Where `show` has put what did not fit.
    shows_secrets: bool = False  # The user allowed this very file, so only toh's own keys are masked.

    @property
    def cwd(self) -> Path:
        return self.workspace.root

    @property
    def redactor(self) -> ResultRedactor:
        return self.workspace.result_redactor

    @property
    def arguments_text(self) -> str:
        """The call's values and its name, one a line."""
        return "\n".join([*map(as_text, (self.call.parsed_arguments() or {}).values()), self.call.name])

    def resolve(self, path: str, *, may_create: bool = False) -> Path:
        """The real path that the model means. One in /tmp is the file that commands find there."""
        if not path or "\0" in path:
            raise ToolError(f"{path!r} is not a path.")
        if "/output/" in path and re.search(SAVED_PATH, path) and not os.path.exists(path):
            raise ToolError(f"{path} is no longer kept.", "Run the call that gave it again.")
        policy, is_auto = self.permissions.policy, self.permissions.effective_mode == "auto"
        if variable := re.match(r"\$(TMPDIR|\{TMPDIR\})(?=/|$)", path):
            path = policy.temp.variable(is_private=self.permissions.mode != "full") + path[variable.end() :]
        place = self.cwd / os.path.expanduser(path)
        for _ in range(2):  # A link in the temp folder can lead to /tmp again.
            is_private = is_auto and place.is_relative_to(TMP) and not self._is_in_real_tmp(place, may_create)
            place = policy.follow(as_on_disk(policy.temp.locate(place, is_private=is_private)))
        return place

    def _is_in_real_tmp(self, path: Path, may_create: bool) -> bool:
        """Whether `path` means the real /tmp: its entry exists there, and is not a clash with a new file."""
        name, policy = name_in_tmp(path), self.permissions.policy
        places = (*policy.tops, *policy.readable, *self.permissions.named_places())
        if TMP in policy.tops or (name and name in map(name_in_tmp, places)):
            return True
        is_new_file = may_create and path.parent == TMP and str(path) not in self.session.seen
        return bool(name) and os.path.lexists(TMP / name) and not is_new_file

    def request(self, kind: ApprovalKind, subject: str) -> ApprovalRequest:
        return ApprovalRequest(
            self.call.id, self.call.name, kind, subject, decision=self.decisions.get(self.call.id)
        )

    async def require_permission(
        self, kind: ApprovalKind, subject: str, why: str = "", **changes: Any
    ) -> ApprovalResponse | None:
        """Return once the mode, a rule or the user allows the call. Otherwise raise `ToolDenied`."""
        request = replace(self.request(kind, subject), why=why, **changes)
        return await self.wait_for_user(self.permissions.require(request, self.emit))

    async def wait_for_user(self, asking: Awaitable[T]) -> T:
        """Await the user before the call acts. If interrupted here, the call reports that it did nothing."""
        self.is_waiting = True
        response = await self._untimed(asking)
        self.is_waiting = False
        return response

    async def ask_user(self, question: str) -> bool:
        """Put a yes-or-no question to the user, in any mode. With nobody to ask, the answer is no."""
        request = self.request("question", self.redactor.redact(question))
        return await self._untimed(self.permissions.ask(request, self.emit))

    async def _untimed(self, asking: Awaitable[T]) -> T:
        asked = time.monotonic()
        try:
            return await asking
        finally:
            self.started += time.monotonic() - asked

    async def before_change(self, *paths: Path) -> None:
        """Await this just before changing files, so that undo covers it. With no `paths`, any can change."""
        policy = self.permissions.policy
        kept = [path for path in paths if policy.is_in_workspace(path) or not policy.temp.holds(path)]
        for path in kept:
            if not policy.is_in_workspace(path):
                policy.temp.share(path)
        if self.on_change and (kept or not paths):
            await self.on_change(kept)

    async def find_secrets(self, *paths: Path, command: str = "") -> None:
        """Bring the redactor up to date. It also looks in `paths`, and in the files that `command` names."""
        await self.redactor.update(self.permissions.policy, command, paths=paths)

    def progress(self, text: str) -> None:
        """Show the user more output while the call runs."""
        self.emit(ToolCallProgress(self.call.id, self.redactor.redact(printable(text))))

    def show(self, output: Capture, spare_bytes: int = 0) -> str:
        """`output` as the model reads it, with room left in the result. What does not fit goes to a file."""

        def save(capture: Capture) -> Path:
            outputs = self.workspace.saved_outputs
            self.saved_output = outputs.add(capture, self.permissions.policy, self.arguments_text)
            return self.saved_output

        return output.text(self.output_limit - spare_bytes, self.redactor, save).rstrip("\n")

    def result(self, output: str, notes: Iterable[str] = (), **fields: Any) -> ToolResult:
        """`notes` are lines that follow the output for the model alone."""
        note = "\n".join(notes)
        output = "\n".join(filter(None, (output, note)))
        return ToolResult(self.call.id, self.call.name, output, model_note=note, **fields)


class Tool(ABC, Generic[Arguments]):
    """A subclass declares all that the model, the loop and the front ends need to know about it."""

    name: str
    description: str
    arguments: type[Arguments]  # The JSON Schema is generated from this, and each call is checked against it.
    kind: ToolKind = "other"
    subject_argument = ""  # The argument that says what a call works on. Without one, all are shown.
    # How a transcript shows a good result: only when expanded, or whole, as text or as Markdown.
    result_view: Literal["folded", "text", "markdown"] = "folded"
    is_listed = True  # Whether requests describe it. If not, it can still be called.
    concurrent = False  # Whether adjacent calls to such tools can run side by side.
    changes_files = False  # A tool that sets this awaits `context.before_change` before it changes a file.

    @abstractmethod
    async def run(self, arguments: Arguments, context: ToolContext) -> ToolResult:
        """Raise `ToolError` to fail with a message for the model."""

    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, json_schema(cast(type, self.arguments)))

    @classmethod
    def subject(cls, arguments: Json) -> str:
        """What a call works on, as a transcript shows it. The arguments may be incomplete or invalid."""
        if cls.subject_argument:
            return as_text(arguments.get(cls.subject_argument, ""))
        return " ".join(f"{name}={as_text(value)}" for name, value in arguments.items())

    @classmethod
    def kind_of(cls, arguments: Json) -> ToolKind:
        """The kind of one call, for a tool that does several things."""
        return cls.kind

    @classmethod
    def summary(cls, details: Json) -> str:
        """A few words on a result, such as "12 lines", from its `details`."""
        return ""


@lru_cache(maxsize=256)
def json_schema(arguments: type) -> Json:
    """The schema of a Struct, in the compact form that every vendor accepts."""
    (reference,), definitions = msgspec.json.schema_components([arguments])
    schema = definitions.pop(reference["$ref"].rpartition("/")[2])
    properties = {name: _compact(value) for name, value in schema["properties"].items()}
    compact = {"type": "object", "properties": properties, "required": schema["required"]}
    return compact | {"$defs": definitions} if definitions else compact


def _compact(schema: Json) -> Json:
    """`schema` without a default or a null option, since leaving the argument out means the same."""
    options = [option for option in schema.get("anyOf", ()) if option != {"type": "null"}]
    compact = {key: value for key, value in schema.items() if key not in ("default", "anyOf")}
    return compact | (options[0] if len(options) == 1 else {"anyOf": options} if options else {})
