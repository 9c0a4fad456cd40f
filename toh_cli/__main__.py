"""The program's entry point: the only place that tunes the whole process, which a library must not do."""

import atexit
import gc
import os
import signal
import sys
import warnings

_ALLOCATIONS_PER_COLLECTION = 80_000  # More than a one-shot turn makes. The default is 700.


def main() -> None:
    status = 1
    # Registered first, so it runs last. `_exit` skips the slow freeing of every object at shutdown.
    atexit.register(lambda: os._exit(status))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the parent ignores it, every exit status is lost.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # Pillow warns about damaged metadata, which toh drops, and huge images, which toh refuses.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # If click is installed (`mcp` needs it), httpx imports its own CLI, with Rich and Pygments.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    _import_msgspec()

    from toh_cli.cli.main import main as run

    try:
        run()
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else 1
        raise


def _import_msgspec() -> None:
    """Import msgspec without its optional typing_extensions, as slow to import as ten modules of toh."""
    is_hidden = sys.modules.setdefault("typing_extensions", None) is None  # type: ignore[arg-type]
    import msgspec  # noqa: F401

    if is_hidden:
        del sys.modules["typing_extensions"]


if __name__ == "__main__":
    main()
