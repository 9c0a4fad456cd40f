"""Work that a cancellation cannot simply cut off."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def to_its_end(work: Awaitable[T], on_cancel: Callable[[], object] = lambda: None) -> T:
    """Await `work`. If cancelled, call `on_cancel`, let `work` finish, and only then re-raise."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        on_cancel()
        await task
        raise


async def in_thread(work: Callable[[threading.Event], T]) -> T:
    """Run `work` in a thread. Its argument is an event that is set when the caller stops waiting."""
    stop = threading.Event()
    try:
        return await asyncio.to_thread(work, stop)
    finally:
        stop.set()
