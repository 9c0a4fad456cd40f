"""The Typer app, and what its commands share.

`--help` and completion load every command's module, so commands defer their heavy imports.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from importlib import import_module
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args

import typer
from typer.core import TyperGroup, TyperOption

from toh_cli.cli.flags import COMMANDS, Flag
from toh_cli.cli.output import exit_quietly, redactor, say
from toh_cli.core import __version__
from toh_cli.core.errors import TohError
from toh_cli.core.text import visible

if TYPE_CHECKING:
    from toh_cli.config.settings import Settings
    from toh_cli.net.client import HttpClient

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
YesFlag = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., None])

_DEFAULT_COMMAND = "chat"
_OWN_OPTIONS = ("--help", "-h", "--version", "-V")


class Commands(TyperGroup):
    """Imports a command only when it is needed. Arguments that name no command go to `chat`."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        module, name = COMMANDS[cmd_name]
        command = typer.main.get_command(getattr(import_module(f"toh_cli.cli.commands.{module}"), name))
        command.name = cmd_name
        _adapt(command)
        return command

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args or args[0] not in (*COMMANDS, *_OWN_OPTIONS):
            args = [_DEFAULT_COMMAND, *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Typer would turn it into status 1.
            exit_quietly()
        except KeyboardInterrupt:  # Typer would exit without the object that --json promises.
            raise typer.Abort from None


app = typer.Typer(
    cls=Commands,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _adapt(command: Any) -> None:
    """Give a command and its subcommands `--debug` and plain help. Rich's boxes cut option names short."""
    command.rich_markup_mode, command.short_help = None, command.help
    if not isinstance(command, TyperGroup):
        command.format_options = partial(_format_options, command)
    option = TyperOption(
        param_decls=["--debug"],
        is_flag=True,
        default=False,
        help="Log requests, timings and tracebacks to stderr.",
        expose_value=False,
        callback=_log_to_stderr,
    )
    command.params.append(option)
    for subcommand in getattr(command, "commands", {}).values():
        _adapt(subcommand)


def _format_options(command: Any, context: Any, formatter: Any) -> None:
    """List the options by panel. Typer's plain help would put them all under one heading."""
    sections = defaultdict(list)
    for each in command.get_params(context):
        if record := each.get_help_record(context):
            sections[each.rich_help_panel or f"{each.param_type_name.capitalize()}s"].append(record)
    for title, records in sections.items():
        with formatter.section(title):
            formatter.write_dl(records)


def _log_to_stderr(context: Any, option: Any, wanted: bool) -> None:
    import logging

    class Formatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return visible(super().format(record))

    logger = logging.getLogger("toh_cli")
    if wanted and not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(Formatter("[toh %(relativeCreated)6.0f ms] %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"toh {__version__}")
        raise typer.Exit


@app.callback()
def toh(
    version: bool = typer.Option(
        False, "--version", "-V", help="Print the version.", callback=_print_version, is_eager=True
    ),
) -> None:
    """A coding agent for the terminal.

    `toh` opens the chat, and `toh "PROMPT"` runs one turn. The most used of their options:

    \b
      -m, --model PROVIDER/MODEL  The model to use.
      --mode MODE                 read-only, ask (the default), auto or full.
      --check COMMAND             The turn succeeds only once this passes.
      --attempts N                Try N at once; apply the first that passes.
      -c, --continue              Continue this folder's newest session.
      -r, --resume [ID]           Resume a session by id. Alone, pick one.
      -a, --attach FILE           Attach an image, a text file or a PDF.
      --json                      Print the result as one JSON object.

    `toh chat --help` lists them all.
    """


def run_command() -> int:
    """Returns the exit status."""
    try:
        status = app(prog_name="toh", standalone_mode=False)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except typer.TyperException as mistake:
        raise _usage_error(mistake) from None
    return status if isinstance(status, int) else 0


def _usage_error(mistake: typer.TyperException) -> TohError:
    context, message = getattr(mistake, "ctx", None), mistake.format_message()
    command = context.command_path if context else "toh"
    hint = f"See `{command} --help`."
    if command.endswith(_DEFAULT_COMMAND) and "extra argument" in message:
        hint = "Put the whole prompt in quotes."
    elif "No such option" in message and any(re.match(r"-[^=]*\s", word) for word in sys.argv[1:]):
        hint = "Put -- before a prompt that starts with a dash."
    elif "No such option" in message and command == "toh mcp add" and "--" not in sys.argv:
        hint = "Put -- before the server's command, as in `toh mcp add NAME -- COMMAND ARG...`."
    elif context and message == "Missing command.":
        message = f"`{command}` needs one of: {', '.join(context.command.commands)}."
    return TohError("USAGE", message, hint)


def with_flags(panels: Mapping[str, Mapping[str, Flag]]) -> Callable[[Command], Command]:
    """Declare these options in place of a command's `**given`. An omitted option arrives as None."""

    def parameter(name: str, flag: Flag, panel: str) -> Parameter:
        option = typer.Option(
            None,
            *flag.spellings.split(),
            help=flag.help,
            metavar=flag.metavar or None,
            min=1 if flag.type is int else None,
            rich_help_panel=panel or None,
            show_default=False,
        )
        return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=flag.type)

    def decorate(command: Command) -> Command:
        *own, _ = signature(command).parameters.values()
        added = (parameter(*each, panel) for panel, flags in panels.items() for each in flags.items())
        vars(command)["__signature__"] = Signature([*own, *added])  # Typer reads the parameters here.
        return command

    return decorate


def choices(literal: object) -> str:
    *others, last = get_args(literal)
    return f"{', '.join(others)} or {last}"


def defer_to_subcommand(context: typer.Context) -> bool:
    """Whether a subcommand follows the group. If so, the group's options become its defaults."""
    if context.invoked_subcommand:
        given = {name: value for name, value in context.params.items() if value}
        context.default_map = {context.invoked_subcommand: given}
    return bool(context.invoked_subcommand)


def current_settings() -> "Settings":
    from toh_cli.config.project import settings_for

    settings, notices = settings_for(Path.cwd())
    say_notes(*(notice.message for notice in notices))
    return settings


def with_client(work: Callable[["HttpClient"], Awaitable[T]]) -> T:
    from toh_cli.net.client import HttpClient

    async def with_own_client() -> T:
        async with HttpClient(redactor) as client:
            return await work(client)

    return run(with_own_client())


def run(work: Coroutine[Any, Any, T]) -> T:
    import asyncio  # Importing it takes a fifth of a quick command's time.

    return asyncio.run(work)


def say_notes(*notes: object) -> None:
    for note in notes:
        say(str(note))
