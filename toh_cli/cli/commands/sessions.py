"""`toh sessions`: the stored conversations."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from toh_cli.cli.commands import JsonFlag, YesFlag
from toh_cli.cli.output import confirm, mask_known_keys, print_json, print_json_with_list, redactor, say
from toh_cli.core.errors import TohError
from toh_cli.core.text import one_line
from toh_cli.render.export import Format, export_session, save_export
from toh_cli.sessions.session import Session
from toh_cli.sessions.store import (
    SessionInfo,
    delete_session,
    find_session,
    list_sessions,
    read_session,
    search_sessions,
)

app = typer.Typer(add_completion=False, help="List, show, search, export and delete stored conversations.")

SessionId = Annotated[str, typer.Argument(metavar="ID", help="A session's id, or the start of it.")]
AllFlag = Annotated[bool, typer.Option("--all", help="Those of every folder, not just this one.")]


@app.command("list")
def list_(everywhere: AllFlag = False, as_json: JsonFlag = False) -> None:
    """List the sessions of this folder and its worktrees, newest first."""
    sessions = list_sessions(None if everywhere else Path.cwd())
    if as_json:
        print_json(sessions)
    elif sessions:
        print("\n".join(_summary_line(info, everywhere) for info in sessions))
    elif everywhere:
        say("No sessions yet.")
    else:
        say("No sessions in this folder. --all lists those of every folder.")


@app.command()
def search(
    query: Annotated[str, typer.Argument(help="Text to find, in any case.")], as_json: JsonFlag = False
) -> None:
    """Find the sessions, of every folder, whose prompts or answers hold some text."""
    hits = list(search_sessions(query, list_sessions()))
    if as_json:
        print_json([asdict(hit.session) | {"excerpt": hit.excerpt, "branch": hit.branch} for hit in hits])
    elif hits:
        for hit in hits:
            print(f"{_summary_line(hit.session, with_folder=True)}\n    {hit.excerpt}")
            if hit.branch:
                print(f"    (On another branch: see /tree, or export with --branch {hit.branch}.)")
    else:
        say(f"No session holds {query!r}.")


@app.command()
def show(id: SessionId, as_json: JsonFlag = False) -> None:
    """Print a conversation."""
    info = find_session(id)
    session = _read(info)
    if as_json:
        print_json_with_list(asdict(info), "messages", session.history())
    else:
        from toh_cli.cli.terminal_view import print_messages

        print_messages(map(redactor.redact_content, session.transcript()))


@app.command()
def export(
    id: SessionId,
    format: Annotated[
        Format | None, typer.Option("--format", "-f", help="Default: by the file's suffix, else markdown.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", dir_okay=False, help="Write here, not to stdout."),
    ] = None,
    branch: Annotated[
        str | None,
        typer.Option(metavar="TURN", help="Another branch than the current one, by its last turn."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
) -> None:
    """Write a conversation as Markdown, JSON, one self-contained HTML page, or an ATIF trajectory."""
    if as_json and format not in (None, "json"):
        raise TohError("USAGE", f"--json and --format {format} disagree.", "Leave one of them out.")
    format = "json" if as_json else format
    session = _read(find_session(id))
    if output and str(output) not in ("-", "/dev/stdout"):
        save_export(session, output, redactor, format, branch)
        say(f"Wrote {output}.")
    else:
        sys.stdout.buffer.writelines(export_session(session, format or "markdown", redactor, branch))


@app.command()
def delete(id: SessionId, yes: YesFlag = False) -> None:
    """Delete a session, with its checkpoints and the images that only it uses."""
    info = find_session(id)
    confirm(f"Delete session {info.id} ({info.title})?", yes)
    delete_session(info)
    say(f"Deleted session {info.id}.")


def _read(info: SessionInfo) -> Session:
    mask_known_keys()  # The log can hold a key that toh learned only later.
    session = read_session(info)
    if damage := session.take_damage_report():
        say(f"toh: {damage}")
    return session


def _summary_line(info: SessionInfo, with_folder: bool) -> str:
    updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(info.updated))
    folder = f"  ({one_line(info.folder, 200)})" if with_folder else ""
    return f"{info.id}  {updated}  {one_line(info.title, 80) or '(untitled)'}{folder}"
