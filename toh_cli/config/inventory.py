"""What toh made of each piece of a user's set-up, for `toh doctor` and the chat to show."""

from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from toh_cli.core.text import well_formed

Kind = Literal["instructions", "skill", "command", "subagent", "hook", "mcp", "rule", "variable"]
State = Literal["loaded", "skipped", "untrusted"]


class Item(Struct, frozen=True):
    kind: Kind
    name: str
    path: Path
    state: State = "loaded"
    reason: str = ""  # Why it is skipped, what waits for trust, or when it applies.
    ignored: tuple[str, ...] = ()  # The fields that toh ignores.

    def to_json(self) -> dict[str, object]:
        texts = {name: well_formed(str(getattr(self, name))) for name in ("name", "path", "reason")}
        return asdict(self) | texts
