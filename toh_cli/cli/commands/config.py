"""`toh config` and `toh doctor`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from toh_cli.cli.commands import JsonFlag, YesFlag
from toh_cli.cli.output import confirm, mask_known_keys, print_json, redactor, say
from toh_cli.cli.provider_input import with_client
from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.paths import chosen_editor, editor_command
from toh_cli.core.text import well_formed

app = typer.Typer(add_completion=False, help="Find and edit the settings, and trust a project's.")

ProjectFlag = Annotated[bool, typer.Option("--project", help="The project's .toh/config.toml instead.")]

doctor_app = typer.Typer(add_completion=False)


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
    load_settings(file)  # A broken one cannot be trusted, which CI must hear of.
    if items := project.trust_request(root):
        for path, asks in trust.asks_by_file(items).items():
            say("\n  ".join([f"{path} would:", *asks]))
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
    from toh_cli.cli.provider_views import show_checks, show_inventory
    from toh_cli.manage.diagnostics import diagnose

    diagnosis = with_client(lambda client: diagnose(client, Path.cwd()))
    if as_json:
        print_json(asdict(diagnosis) | {"items": [item.to_json() for item in diagnosis.items]})
    else:
        show_checks(diagnosis.checks)
        show_inventory(diagnosis.items, Path.cwd())
    if diagnosis.error:
        raise typer.Exit(diagnosis.error.exit_status)
