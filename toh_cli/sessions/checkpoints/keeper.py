"""A program that outlives a toh that is killed during a call, to save what only that toh held.

That is the content of secret files that the call changed, and git's packs that it deleted. toh sends both to
stdin. The arguments are toh's activity file and the seconds to wait for its commands to end. Only the
standard library can be imported.
"""

import marshal
import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial


def main(activity: str, grace: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # A logout sends these to every process.
        signal.signal(number, signal.SIG_IGN)
    copies: dict[bytes, bytes] = {}
    packs: dict[str, int] = {}
    with suppress(EOFError):
        while True:
            copies, packs = marshal.load(sys.stdin.buffer)
    with open(activity, "rb") as file:
        if not any(file.read(4)):  # No call was running.
            return
    time.sleep(float(grace))
    saved = {path: None if _holds(path, content) else content for path, content in copies.items()}
    marshal.dump(saved, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    os.fsync(sys.stdout.fileno())
    for link, descriptor in packs.items():
        os.unlink(link)  # In another process it would lead to another file.
        if not os.fstat(descriptor).st_nlink:
            os.lseek(descriptor, 0, os.SEEK_SET)
            with open(link, "wb") as copy:
                copy.writelines(iter(partial(os.read, descriptor, 1 << 20), b""))


def _holds(path: bytes, content: bytes) -> bool:
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read(len(content) + 1) == content
    return False


if __name__ == "__main__":
    main(*sys.argv[1:])
