"""The files that a command has shown the model whole, which count as read."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from toh_cli.core.errors import ToolError
from toh_cli.tools.permissions.shell_scan import expand_word, scan_commands, with_folders
from toh_cli.tools.read import digest, open_regular
from toh_cli.tools.tool import MAX_OUTPUT_BYTES, ToolContext

_PRINTERS = ("cat", "nl", "head", "tail", "sed")
_LINE_NUMBER = r"(?m)^ *\d+\t|^ {7}$"  # As `cat -n` and `nl` print it.
_MAX_FILES = 100


class PrintedFiles:
    """The files that a command may print, or write from a here-document."""

    def __init__(self, command: str, context: ToolContext) -> None:
        self._command = command
        self._paths: list[Path] = []
        if any(f"{program} " in command for program in _PRINTERS):
            for name in islice(_named_files(command, context.cwd), _MAX_FILES):
                with suppress(OSError, ToolError):
                    self._paths.append(context.resolve(str(name)))

    def seen_in(self, output: str) -> dict[str, str]:
        """The digests, by real path, of the files that `output` shows whole, uncut and unmasked."""
        seen, output, start = {}, output.replace("\ufeff", ""), "\n"
        for path in self._paths:
            with suppress(OSError, ToolError, UnicodeError):
                with open_regular(path) as file:
                    data = file.read(2 * MAX_OUTPUT_BYTES)
                # After a file with no final newline, the next file starts on the same line.
                end = "\n" if data.endswith(b"\n") else ""
                text = start + data.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n") + end
                is_shown, start = any(text in f"\n{view}\n" for view in self._views(output)), end
                if is_shown and len(data) < 2 * MAX_OUTPUT_BYTES:
                    seen[str(path)] = digest(data)
        return seen

    def _views(self, output: str) -> Iterator[str]:
        yield output
        yield self._command
        yield re.sub(_LINE_NUMBER, "", output)


def _named_files(script: str, root: Path) -> Iterator[Path]:
    with suppress(RecursionError):
        for command, folders in with_folders(scan_commands(script), root):
            if command.program in _PRINTERS:
                for word in (*command.words[1:], *(redirect.target for redirect in command.redirects)):
                    yield from (
                        folder / name for folder in folders for name in expand_word(word, folder) or ()
                    )
