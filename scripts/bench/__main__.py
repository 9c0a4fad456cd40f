"""Prints a Markdown table for each group. The provider is a scripted server on loopback."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
import chat
import checkpoints
import images
from figures import print_table
from programs import PROGRAMS, Bench
from support.server import Server

PARTS = {"images": images, "checkpoints": checkpoints, "chat": chat}


def main() -> None:
    groups = [*PROGRAMS, *PARTS]
    parser = argparse.ArgumentParser("python scripts/bench", description=__doc__)
    parser.add_argument("groups", nargs="*", default=groups, help=", ".join(groups))
    parser.add_argument("--runs", type=int, default=3, help="of each whole program; the median is shown")
    options = parser.parse_args()
    for name in os.environ.keys() - {"PATH"}:  # No real key or provider can be reached by accident.
        del os.environ[name]
    os.environ.update(LANG="C.UTF-8", PYTHON_KEYRING_BACKEND="keyring.backends.fail.Keyring")
    with Server() as server, tempfile.TemporaryDirectory() as scratch:
        os.environ.update(DEEPSEEK_API_KEY="sk-bench-key", DEEPSEEK_BASE_URL=server.url)
        bench = Bench(server, Path(scratch), options.runs)
        for name in options.groups:
            bench.start_afresh()
            title = name.replace("_", " ").capitalize()
            if name in PARTS:
                print_table(title, PARTS[name].measure())
                continue
            print(f"\n| {title} | Seconds | CPU seconds | Peak MB |\n|---|--:|--:|--:|")
            for row in PROGRAMS[name](bench):
                print(row, flush=True)


main()
