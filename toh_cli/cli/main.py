"""The `toh` program: finds the command, runs it, and turns any failure into a message and a status."""

import os
import re
import sys
from io import TextIOWrapper
from typing import NoReturn

from toh_cli.cli.flags import COMMANDS, parse_plain, with_resume_value
from toh_cli.cli.output import BROKEN_PIPE, exit_quietly, mask_known_keys, redactor, report_error, say
from toh_cli.core.errors import TohError, explain_and_log
from toh_cli.core.paths import change_folder, require_home

# With one of these options, a word such as "what" is a prompt and not a mistyped `chat`.
_PROMPT_OPTIONS = frozenset(("-c", "--continue", "-r", "--resume", "-p", "--print", "-i", "-m", "--model"))


def main() -> NoReturn:
    if not isinstance(sys.stdout, TextIOWrapper):  # stdout was closed before toh started.
        sys.exit(BROKEN_PIPE)
    sys.stdout.reconfigure(errors="replace")
    os.set_blocking(sys.stdout.fileno(), True)  # Otherwise a slow reader makes a long answer fail.
    # Python makes a closed stream None, and `print` would then send what is meant for stderr to stdout.
    sys.stdin = sys.stdin or open(os.devnull, encoding="utf-8")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    try:
        status = _run()
        sys.stdout.flush()
    except BrokenPipeError:
        exit_quietly()
    except OSError as error:
        say(f"toh: Cannot write the output: {error.strerror}.\nFree some disk space, or send it elsewhere.")
        exit_quietly(1)
    sys.exit(status)


def _run() -> int:
    try:
        require_home()
        return _dispatch(sys.argv[1:])
    except BrokenPipeError:
        raise
    except KeyboardInterrupt:
        error = TohError("ABORTED", "Cancelled.", "Run the command again when you are ready.")
    except Exception as unexpected:
        mask_known_keys()
        error = explain_and_log(unexpected, redactor)
    sys.stdout.flush()  # If stdout is what failed, it fails again here.
    if error.reason == "USAGE":
        _mask_keys_in_arguments()
    report_error(error.redact(redactor), as_json=bool({"--json", "--jsonl"} & set(sys.argv)))
    return error.kind.exit_status


def _dispatch(args: list[str]) -> int:
    if args[:1] == ["--complete"]:  # Called by the scripts in completions/.
        import typer

        from toh_cli.cli.commands import app
        from toh_cli.cli.completion import complete

        return complete(typer.main.get_command(app), args[1:])
    args = sys.argv[1:] = _with_command_first(args)
    if args == ["version"] or (args[:1] == ["help"] and (len(args) == 1 or args[1] in COMMANDS)):
        args = sys.argv[1:] = [*args[1:], f"--{args[0]}"]  # `help` and `version` are not meant as prompts.
    if args and (args[0] == "chat" or args[0] not in COMMANDS):
        args = sys.argv[1:] = with_resume_value(args)
    if not (args and args[0] in COMMANDS):
        if args and _PROMPT_OPTIONS.isdisjoint(args):
            _refuse_mistyped_command(args[0])
        if (values := parse_plain(args)) is not None:
            from toh_cli.cli.launch import launch

            return launch(values)
    from toh_cli.cli.commands import run_command

    return run_command()


def _with_command_first(args: list[str]) -> list[str]:
    """Move the command to the front of a line such as `-C DIR --json review`, and change to DIR."""
    folder, flags, words = None, list[str](), iter(args)
    for word in words:
        if word in COMMANDS:
            if folder is not None:
                change_folder(folder)
            rest = [*words]
            end = rest.index("--") if "--" in rest else len(rest)
            return [word, *rest[:end], *flags, *rest[end:]]
        if word in ("--debug", "--json"):
            flags.append(word)
        elif word in ("-C", "--cwd"):
            folder = next(words, None)
        elif word.startswith(("-C", "--cwd=")):
            folder = word.removeprefix("-C").removeprefix("--cwd=")
        else:
            break
    return args


def _mask_keys_in_arguments() -> None:
    """A usage error repeats the offending argument, which can be a key in the wrong place."""
    from toh_cli.config.settings import looks_like_key

    mask_known_keys()
    redactor.add(*filter(looks_like_key, re.findall(r"[\w-]+", " ".join(sys.argv[1:]))))


def _refuse_mistyped_command(word: str) -> None:
    from toh_cli.core.text import one_typo_apart

    for command in COMMANDS:
        if not word.startswith("-") and one_typo_apart(word, command):
            hint = f"Did you mean `toh {command}`? To send it as a prompt, use `toh chat {word}`."
            raise TohError("USAGE", f"There is no command {word!r}.", hint)
