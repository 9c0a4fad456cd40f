"""`toh models` and `toh refresh-catalog`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from toh_cli.cli.commands import JsonFlag
from toh_cli.cli.output import console, print_json, say
from toh_cli.cli.provider_input import current_settings, say_notes, with_client
from toh_cli.core.messages import Json
from toh_cli.core.options import THINKING_LEVELS, Thinking, ToolSet, WireApi
from toh_cli.core.text import one_line
from toh_cli.manage.models import (
    ListedModel,
    list_models,
    parse_count,
    parse_levels,
    parse_price,
    set_model_override,
    use_model,
)
from toh_cli.providers.provider import find_provider

if TYPE_CHECKING:
    from toh_cli.manage.refresh import ModelChanges

app = typer.Typer(add_completion=False)
refresh_app = typer.Typer(add_completion=False)

Reference = Annotated[str, typer.Argument(metavar="PROVIDER/MODEL", help="Such as deepseek/deepseek-flash.")]
_FOLLOW = "catalog"
_MAX_NAMES_SHOWN = 8
_PRICE_FIELDS = ("input", "output", "cache_read", "cache_write")


@app.callback(invoke_without_command=True)
def models(
    context: typer.Context,
    search: Annotated[
        str, typer.Option("--search", "-s", metavar="WORDS", help="Only those that match.")
    ] = "",
    provider: Annotated[str | None, typer.Option(help="Only this provider's, even without a key.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also providers without a key, and hidden and deprecated models.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the models that you can use, choose the default, or change one's settings."""
    if context.invoked_subcommand:
        return

    found = list_models(current_settings(), provider=provider, search=search, everything=everything)
    if as_json:
        print_json([_record(listed) for listed in found])
    elif found:
        from toh_cli.cli.provider_views import show_models

        show_models(found)
    elif search:
        say(f"No model matches {search!r}.{'' if everything else ' --all looks further.'}")
    elif provider:
        say(f"No current model of {provider} is known. `toh refresh-catalog --provider {provider}` asks it.")
    else:
        say("No provider is set up. Run `toh login` or `toh providers add`; --all lists every model.")


@app.command()
def use(reference: Reference) -> None:
    """Make a model the default."""
    say_notes(f"The default model is now {reference}.", *use_model(reference))


@app.command("set")
def set_(
    reference: Reference,
    context_window: Annotated[
        str | None, typer.Option(metavar="N", help=f"In tokens, or `{_FOLLOW}` to follow it again.")
    ] = None,
    max_tokens: Annotated[
        str | None, typer.Option(metavar="N", help=f"Max output tokens, or `{_FOLLOW}`.")
    ] = None,
    thinking_levels: Annotated[
        str | None, typer.Option(metavar="A,B", help=f"Out of {', '.join(THINKING_LEVELS)}; or `{_FOLLOW}`.")
    ] = None,
    default_thinking: Annotated[Thinking | None, typer.Option(help="`omit` leaves it to the vendor.")] = None,
    images: Annotated[bool | None, typer.Option(help="Whether it can see images.")] = None,
    documents: Annotated[bool | None, typer.Option(help="Whether lists say that it reads PDFs.")] = None,
    web_search: Annotated[bool | None, typer.Option(help="Whether the provider searches for it.")] = None,
    subagents: Annotated[bool | None, typer.Option(help="Whether a task can be given to it.")] = None,
    hidden: Annotated[bool | None, typer.Option(help="Whether lists leave it out.")] = None,
    price: Annotated[
        str | None, typer.Option(metavar="IN,OUT[,CACHED]", help=f"Dollars a million tokens, or `{_FOLLOW}`.")
    ] = None,
    api: Annotated[WireApi | None, typer.Option(help="A wire API other than the provider's.")] = None,
    developer_role: Annotated[
        bool | None, typer.Option(help="Whether instructions use the role `developer`.")
    ] = None,
    tool_set: Annotated[ToolSet | None, typer.Option(help="The tools that it is offered.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="First forget what was set before.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Change a model's settings, which override the catalog."""
    plain = {
        "default_thinking": default_thinking,
        "images": images,
        "documents": documents,
        "web_search": web_search,
        "subagents": subagents,
        "hidden": hidden,
        "api": api,
        "developer_role": developer_role,
        "tool_set": tool_set,
    }
    typed = {
        "context_window": (context_window, parse_count),
        "max_tokens": (max_tokens, parse_count),
        "thinking_levels": (thinking_levels, parse_levels),
        "price": (price, parse_price),
    }
    fields: dict[str, object] = {key: value for key, value in plain.items() if value is not None}
    for key, (text, parse) in typed.items():
        if text is not None:
            fields[key] = None if text == _FOLLOW else parse(text)
    listed, notes = set_model_override(reference, fields, reset=reset)
    say_notes(*notes)
    if as_json:
        print_json(_record(listed))
    else:
        from toh_cli.cli.provider_views import show_models

        show_models([listed])


def _record(listed: ListedModel) -> Json:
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
    provider: Annotated[str | None, typer.Option(help="Ask this provider for its own list instead.")] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="URL_OR_FILE", help="A copy of models.dev's api.json.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Refresh the models' limits and prices from models.dev."""
    from toh_cli.manage import refresh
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
    (print_json if as_json else _show)(changes)


def _show(changes: ModelChanges) -> None:
    from toh_cli.render.setup import changes_text

    print(changes_text(changes))
    for kind, names in changes.by_kind.items():
        for name in names[:_MAX_NAMES_SHOWN]:
            print(f"  {kind:8} {one_line(name, 100)}")
        if len(names) > _MAX_NAMES_SHOWN:
            print(f"  {kind:8} and {len(names) - _MAX_NAMES_SHOWN:,} more")
    for provider in changes.kept_hosts:
        say(f"The data gives {provider} another host, which toh ignores so that your key stays where it was.")
