"""Desktop notifications, which the terminal shows. So they also work over SSH."""

import asyncio
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from toh_cli.core.paths import find_program
from toh_cli.core.text import one_line

# The text of OSC 9 must not start with a number, which would make it another command.
_OSC_9 = "\x1b]9;toh · {title}: {body}\x07"
_OSC_99 = "\x1b]99;i=toh:d=0;toh · {title}\x1b\\\x1b]99;i=toh:d=1:p=body;{body}\x1b\\"
_OSC_777 = "\x1b]777;notify;toh · {title};{body}\x07"
# By a part of the terminal's name. Any other gets none, since some print what they do not know.
_SEQUENCES = {
    **dict.fromkeys(("iterm", "ghostty", "wezterm"), _OSC_9),
    "kitty": _OSC_99,
    **dict.fromkeys(("foot", "rxvt"), _OSC_777),
}
_TMUX_TIMEOUT = 2
_MAX_TITLE_LENGTH, _MAX_BODY_LENGTH = 40, 160


async def notification(title: str, body: str, environment: Mapping[str, str], root: Path) -> str:
    """What to write to the terminal. Empty if it is not known to show notifications."""
    if is_in_tmux := "TMUX" in environment:
        names = [await asyncio.to_thread(_tmux_client, environment, root)]
    else:
        names = [environment.get(name, "") for name in ("TERM", "TERM_PROGRAM", "LC_TERMINAL")]
    known = (sequence for name in names for part, sequence in _SEQUENCES.items() if part in name.lower())
    title, body = one_line(title, _MAX_TITLE_LENGTH), one_line(body, _MAX_BODY_LENGTH)
    sequence = next(known, "").format(title=title.replace(";", ","), body=body.replace(";", ","))
    return (
        "\x1bPtmux;" + sequence.replace("\x1b", "\x1b\x1b") + "\x1b\\"
        if is_in_tmux and sequence
        else sequence
    )


def _tmux_client(environment: Mapping[str, str], root: Path) -> str:
    """The names of the terminal that is attached now. The variables tell only of the first one."""
    with suppress(OSError, subprocess.TimeoutExpired):
        if tmux := find_program("tmux", root):
            command = [tmux, "display-message", "-p", "#{client_termname} #{client_termtype}"]
            answer = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=_TMUX_TIMEOUT
            )
            return answer.stdout.decode(errors="replace")
    return ""
