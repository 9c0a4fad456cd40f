"""The commands for models and uploads: `toh models`, `toh refresh-catalog` and `toh files`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from toh_cli.cli.commands import (
    JsonFlag,
    YesFlag,
    choices,
    current_settings,
    defer_to_subcommand,
    say_notes,
    with_client,
    with_flags,
)
from toh_cli.cli.flags import Flag
from toh_cli.cli.output import confirm, console, print_json, say
from toh_cli.core.messages import Json
from toh_cli.core.options import THINKING_LEVELS, Thinking, ToolSet, WireApi
from toh_cli.core.text import one_line, plural

if TYPE_CHECKING:
    from toh_cli.manage.models import ListedModel
    from toh_cli.manage.refresh import ModelChanges

app, refresh_app = typer.Typer(add_completion=False), typer.Typer(add_completion=False)
files_app = typer.Typer(
    add_completion=False, help="List or delete the images that toh has uploaded to DeepSeek."
)

Reference = Annotated[str, typer.Argument(metavar="PROVIDER/MODEL", help="Such as deepseek/deepseek-flash.")]
Uploader = Annotated[str | None, typer.Option(metavar="NAME", help="The provider whose uploads to use.")]

_FOLLOW = "catalog"  # The value that removes an override.
_MAX_NAMES_SHOWN = 8
_PRICE_FIELDS = ("input", "output", "cache_read", "cache_write")
_LEVELS = ", ".join(THINKING_LEVELS)
# The options of `toh models set`, keyed by the setting that each changes.
_FIELDS = {
    "context_window": Flag("--context-window", str, "N", f"In tokens, or `{_FOLLOW}` to follow it again."),
    "max_tokens": Flag("--max-tokens", str, "N", f"Max output tokens, or `{_FOLLOW}`."),
    "thinking_levels": Flag("--thinking-levels", str, "A,B", f"Out of {_LEVELS}; or `{_FOLLOW}`."),
    "default_thinking": Flag("--default-thinking", Thinking, "LEVEL", "`omit` leaves it to the vendor."),
    "images": Flag("--images/--no-images", bool, "", "Whether it can see images."),
    "documents": Flag("--documents/--no-documents", bool, "", "Whether lists say that it reads PDFs."),
    "web_search": Flag("--web-search/--no-web-search", bool, "", "Whether the provider searches for it."),
    "subagents": Flag("--subagents/--no-subagents", bool, "", "Whether a task can be given to it."),
    "hidden": Flag("--hidden/--no-hidden", bool, "", "Whether lists leave it out."),
    "price": Flag("--price", str, "IN,OUT[,CACHED]", f"Dollars a million tokens, or `{_FOLLOW}`."),
    "api": Flag("--api", WireApi, "API", f"Instead of the provider's: {choices(WireApi)}."),
    "developer_role": Flag(
        "--developer-role/--no-developer-role", bool, "", "Send instructions as `developer`."
    ),
    "tool_set": Flag("--tool-set", ToolSet, "SET", f"The tools that it is offered: {choices(ToolSet)}."),
}


@app.callback(invoke_without_command=True)
@app.command("list", hidden=True)
def models(
    context: typer.Context,
    search: Annotated[
        str, typer.Option("--search", "-s", metavar="WORDS", help="Only those that match.")
    ] = "",
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this provider's, even without a key.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also providers without a key, and hidden and deprecated models.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the models that you can use, choose the default, or change one's settings."""
    if defer_to_subcommand(context):
        return
    from toh_cli.manage.models import list_models

    found = list_models(current_settings(), provider=provider, search=search, everything=everything)
    if as_json:
        print_json([_as_json(listed) for listed in found])
    elif found:
        from toh_cli.cli.views import show_models

        show_models(found)
    elif search:
        say(f"No model matches {search!r}.{'' if everything else ' --all looks further.'}")
    elif provider:
        say(f"No current model of {provider} is known. `toh refresh-catalog --provider {provider}` asks it.")
    else:
        say("No model is known yet. Run `toh login` or `toh providers add`; --all lists every model.")


@app.command()
def use(reference: Reference) -> None:
    """Make a model the default."""
    from toh_cli.manage.models import use_model

    say_notes(f"The default model is now {reference}.", *use_model(reference))


@app.command("set")
@with_flags({"": _FIELDS})
def set_(
    reference: Reference,
    reset: Annotated[bool, typer.Option("--reset", help="First forget what was set before.")] = False,
    as_json: JsonFlag = False,
    **given: Any,
) -> None:
    """Change a model's settings, which override the catalog."""
    from toh_cli.cli.views import show_models
    from toh_cli.manage.models import parse_count, parse_levels, parse_price, set_model_override

    parsers = {
        "context_window": parse_count,
        "max_tokens": parse_count,
        "thinking_levels": parse_levels,
        "price": parse_price,
    }
    fields = {key: value for key, value in given.items() if value is not None}
    for key, parse in parsers.items():
        if key in fields:
            fields[key] = None if fields[key] == _FOLLOW else parse(fields[key])
    listed, notes = set_model_override(reference, fields, reset=reset)
    say_notes(*notes)
    if as_json:
        print_json(_as_json(listed))
    else:
        show_models([listed])


def _as_json(listed: "ListedModel") -> Json:
    """A model as `--json` prints it. Scripts rely on these names."""
    model, price = listed.model, listed.model.price
    return {
        "provider": listed.provider,
        "id": model.id,
        "name": model.name,
        "source": model.source,
        "capabilities": listed.capabilities,
        "context_window": model.context_window,
        "max_output_tokens": model.max_output_tokens,
        "thinking_levels": model.thinking_levels,
        "cost": price and {kind: getattr(price, kind) for kind in _PRICE_FIELDS},
        "deprecated": model.deprecated,
    }


@refresh_app.command()
def refresh_catalog(
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Ask this provider for its own list instead.")
    ] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="URL_OR_FILE", help="A copy of models.dev's api.json.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Refresh the models' limits and prices from models.dev."""
    from toh_cli.manage import refresh
    from toh_cli.providers.provider import find_provider
    from toh_cli.render.formatting import format_bytes

    if provider and not source:
        say(f"Asking {provider} for its models…")
        changes = with_client(lambda client: refresh.refresh_provider(client, current_settings(), provider))
    else:
        only = find_provider(current_settings(), provider).catalog_key if provider else None
        origin = source or refresh.MODELS_DEV
        say(f"Reading {origin}…")
        with console(stderr=True).status("") as status:

            def progress(size: int) -> None:
                status.update(format_bytes(size))

            changes = with_client(lambda client: refresh.refresh_catalog(client, origin, progress, only=only))
    (print_json if as_json else _show_changes)(changes)


def _show_changes(changes: "ModelChanges") -> None:
    from toh_cli.render.setup import changes_text

    print(changes_text(changes))
    for kind, names in changes.by_kind.items():
        for name in names[:_MAX_NAMES_SHOWN]:
            print(f"  {kind:8} {one_line(name, 100)}")
        if len(names) > _MAX_NAMES_SHOWN:
            print(f"  {kind:8} and {len(names) - _MAX_NAMES_SHOWN:,} more")
    for provider in changes.kept_hosts:
        say(f"The data gives {provider} another host, which toh ignores so that your key stays where it was.")


@files_app.command("list")
def list_files(provider: Uploader = None, as_json: JsonFlag = False) -> None:
    """List toh's uploads, oldest first."""
    from toh_cli.manage.files import files_route, list_uploads

    route = files_route(current_settings(), provider)
    files = with_client(lambda client: list_uploads(client, route))
    if as_json:
        print_json(files)
    elif not files:
        say(f"toh has no uploads on {route.provider}.")
    else:
        from toh_cli.cli.views import show_uploads

        show_uploads(files)


@files_app.command()
def release(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="The uploads to delete; all without any.")
    ] = None,
    provider: Uploader = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete toh's uploads. A session that needs one uploads it again."""
    from toh_cli.manage.files import files_route, list_uploads, release_uploads

    route = files_route(current_settings(), provider)
    files = with_client(lambda client: list_uploads(client, route, ids or ()))
    if files:
        confirm(f"Delete {plural(len(files), 'upload')} from {route.provider}?", yes)
        with_client(lambda client: release_uploads(client, route, files))
    if as_json:
        print_json(files)
    else:
        say(f"Deleted {plural(len(files), 'upload')}.")
