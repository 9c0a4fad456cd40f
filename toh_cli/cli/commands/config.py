"""The commands for the set-up as a whole: `toh config`, `toh doctor` and `toh mcp`."""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict

from toh_cli.cli.commands import JsonFlag, YesFlag, run, say_notes, with_client
from toh_cli.cli.output import confirm, mask_known_keys, print_json, redactor, say
from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.paths import chosen_editor, editor_command
from toh_cli.core.text import one_line, visible, well_formed

if TYPE_CHECKING:
    from toh_cli.manage.mcp import ServerInfo

app = typer.Typer(add_completion=False, help="Find and edit the settings, and trust a project's.")
doctor_app = typer.Typer(add_completion=False)
mcp_app = typer.Typer(add_completion=False, help="Add, list, remove and sign in to MCP servers.")

ProjectFlag = Annotated[bool, typer.Option("--project", help="The project's .toh/config.toml instead.")]
ServerName = Annotated[str, typer.Argument(metavar="NAME", help="The server's name, which its tools carry.")]

_MAX_CELL_LENGTH = 500


@app.command()
def path(project: ProjectFlag = False, as_json: JsonFlag = False) -> None:
    """Print where the settings file is."""
    file = _settings_file(project)
    if as_json:
        places = {"path": file, "data": paths.data_dir(), "cache": paths.cache_dir()}
        print_json({name: well_formed(str(place)) for name, place in places.items()})
    else:
        sys.stdout.buffer.write(bytes(file) + b"\n")


@app.command()
def edit(project: ProjectFlag = False) -> None:
    """Open the settings in $VISUAL or $EDITOR, then check them."""
    from toh_cli.config.settings import load_settings

    file = _settings_file(project)
    file.parent.mkdir(parents=True, exist_ok=True)
    while True:
        _run_editor(file)
        try:
            load_settings(file)
        except TohError as error:
            again = f"{error.message}\nEdit it again?"
            if not (sys.stdin.isatty() and typer.confirm(well_formed(again), default=True, err=True)):
                command = "toh config edit --project" if project else "toh config edit"
                hint = f"Your edit is saved. Fix it with `{command}`."
                raise TohError("CONFIG", error.message, hint) from error
        else:
            say(f"{file} is valid.")
            return


@app.command()
def trust(
    revoke: Annotated[bool, typer.Option("--revoke", help="Take all that trust back.")] = False,
    yes: YesFlag = False,
) -> None:
    """Show what this project's settings and other agents' would run or allow, and ask to trust it."""
    from toh_cli.config import project, trust
    from toh_cli.config.settings import load_settings

    root = Path.cwd()
    if revoke:
        trust.revoke_trust(root)
        say("This project's files, and your own files of other agents, are not trusted.")
        return
    file = project.project_settings_file(root)
    load_settings(file)  # Raises for a broken file, so that CI fails.
    if items := project.trust_request(root):
        for path, asks in trust.asks_by_file(items).items():
            say("\n  ".join([visible(f"{path} would:", keep=""), *asks]))
        confirm("Trust all this?", yes)
        trust.trust(root, items)
        say("Trusted, until it changes.")
    else:
        say("All of it is trusted already." if project.trust_items(root) else "Nothing here needs trust.")


def _settings_file(of_project: bool) -> Path:
    from toh_cli.config.project import project_settings_file

    return project_settings_file(Path.cwd()) if of_project else paths.settings_file()


def _run_editor(file: Path) -> None:
    import subprocess

    if not chosen_editor() and not sys.stdin.isatty():
        raise TohError("USAGE", "There is no terminal to edit on.", f"Set EDITOR, or open {file} yourself.")
    mask_known_keys()
    if status := subprocess.call(editor_command(file), env=redactor.environment()):
        hint = f"Set EDITOR to an editor that works, or open {file} yourself."
        raise TohError("USAGE", f"The editor exited with status {status}.", hint)


@doctor_app.command()
def doctor(as_json: JsonFlag = False) -> None:
    """Check the settings, keys, keyring, proxy, catalog, sandbox and set-up. It prints no secret."""
    from toh_cli.cli.views import show_checks, show_inventory
    from toh_cli.manage.diagnostics import diagnose

    diagnosis = with_client(lambda client: diagnose(client, Path.cwd()))
    if as_json:
        print_json(asdict(diagnosis) | {"items": [item.to_json() for item in diagnosis.items]})
    else:
        show_checks(diagnosis.checks)
        show_inventory(diagnosis.items, Path.cwd())
    if diagnosis.error:
        raise typer.Exit(diagnosis.error.exit_status)


@mcp_app.command()
def add(
    name: ServerName,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND [ARG]...]", help="The program to start.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="An HTTP or SSE endpoint, instead of a command."),
    ] = None,
    transport: Annotated[
        str | None, typer.Option(metavar="KIND", help="stdio, http or sse. By default toh finds out.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For a command. A key must be '${VAR}'.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="For a URL. A key must be '${VAR}'.")
    ] = None,
) -> None:
    """Add a server: `toh mcp add NAME -- COMMAND ARG...` or `toh mcp add NAME --url URL`."""
    from toh_cli.manage.mcp import add_server

    words = command or []
    if not url and len(words) == 1 and words[0].startswith(("http://", "https://")):
        url = words.pop()
    fields = {"command": words and words[0], "args": words[1:], "url": url, "transport": transport}
    tables = {"env": _parse_pairs("--env", env, "="), "headers": _parse_pairs("--header", header, ":")}
    add_server(name, fields | tables)
    say(f"Added {name}. Try it with `toh mcp list --check`.")


@mcp_app.command("list")
def list_(
    check: Annotated[bool, typer.Option("--check", help="Connect to each; exit 1 if one fails.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List this folder's servers, with the file and state of each."""
    from toh_cli.manage.mcp import check_servers, list_servers

    servers, notices = list_servers(Path.cwd())
    say_notes(*(notice.message for notice in notices))
    if check:
        servers = run(check_servers(Path.cwd(), servers))
    if as_json:
        print_json(servers)
    elif not servers:
        say("There are no MCP servers. Add one with `toh mcp add NAME -- COMMAND`.")
    else:
        width = max(len(server.name) for server in servers)
        for server in servers:
            target = server.url or shlex.join(filter(None, [server.command, *server.args]))
            print(f"{one_line(server.name, _MAX_CELL_LENGTH):{width}}  {one_line(target, _MAX_CELL_LENGTH)}")
            remarks = "; ".join(filter(None, _remarks(server)))
            print(f"{'':{width}}  {one_line(remarks, 2 * _MAX_CELL_LENGTH)}")
    if any(server.status and server.status.error for server in servers):
        raise typer.Exit(1)


@mcp_app.command()
def remove(name: ServerName) -> None:
    """Remove a server, and sign out of it."""
    from toh_cli.manage.mcp import log_out, remove_server

    remove_server(name)
    say_notes(f"Removed {name}.", *run(log_out(name)))


@mcp_app.command()
def login(
    name: ServerName,
    scope: Annotated[
        list[str] | None,
        typer.Option("--scope", metavar="SCOPE", help="Ask for this too, besides the usual scopes."),
    ] = None,
) -> None:
    """Sign in to a server in your browser."""
    from toh_cli.cli.guided_setup import show_sign_in
    from toh_cli.manage.mcp import log_in

    say(run(log_in(Path.cwd(), name, " ".join(scope or ()).split(), show_sign_in)))


@mcp_app.command()
def logout(name: ServerName) -> None:
    """Revoke and delete a server's sign-in."""
    from toh_cli.manage.mcp import log_out

    say("\n".join(run(log_out(name))) or f"No sign-in was stored for {name}.")


def _remarks(server: "ServerInfo") -> Iterator[str]:
    yield paths.short_path(Path(server.path))
    states = {"loaded": "" if server.enabled else "disabled", "untrusted": "waiting for trust"}
    yield states.get(server.state, f"skipped: {server.reason}")
    yield f"ignores {', '.join(server.ignored)}" if server.ignored else ""
    yield server.status.summary if server.status and server.enabled else ""


def _parse_pairs(option: str, given: list[str] | None, separator: str) -> dict[str, str]:
    parts = [text.partition(separator) for text in given or ()]
    if not all(name.strip() and found for name, found, _ in parts):
        raise TohError("USAGE", f"{option} takes NAME{separator}VALUE.", "See `toh mcp add --help`.")
    return {name.strip(): value.strip() for name, _, value in parts}
