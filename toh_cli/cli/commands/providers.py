"""`toh providers`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from toh_cli.cli import provider_input as given
from toh_cli.cli.commands import JsonFlag, YesFlag
from toh_cli.cli.output import confirm, print_json, say
from toh_cli.cli.provider_input import KeyStdinFlag
from toh_cli.config.settings import ProviderApi
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Json
from toh_cli.core.options import AuthKind
from toh_cli.core.text import plural
from toh_cli.manage.models import describe_provider, list_providers

app = typer.Typer(add_completion=False)

Name = Annotated[str, typer.Argument(metavar="NAME", help="As `toh providers list` shows it.")]
Vendor = Annotated[str | None, typer.Option(metavar="KEY", help="The preset that it is an account of.")]
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="Such as https://llm.example.com/v1.")]
Api = Annotated[ProviderApi | None, typer.Option(help="The vendor's, else chat_completions.")]
Auth = Annotated[AuthKind | None, typer.Option(help="The vendor's, else bearer.")]
KeyEnv = Annotated[str | None, typer.Option(metavar="VARIABLE", help="The variable that holds the key.")]
ClientId = Annotated[str | None, typer.Option(metavar="ID", help="Your own OAuth app, for github-copilot.")]
DisplayName = Annotated[str | None, typer.Option("--name", metavar="TEXT", help="A name to show.")]
Headers = Annotated[
    list[str] | None,
    typer.Option("--header", metavar="'K: V'", help="Repeatable. A secret is `${VARIABLE}`."),
]
Models = Annotated[
    list[str] | None, typer.Option("--model", metavar="ID", help="Repeatable. A model that it does not list.")
]


_TEXT_OPTIONS = ("name", "vendor", "base_url", "api", "auth", "key_env", "oauth_client_id")


@app.callback(invoke_without_command=True)
def providers(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Add, change, test and import providers."""
    if not context.invoked_subcommand:
        list_(as_json=as_json)


@app.command("list")
def list_(
    every_preset: Annotated[bool, typer.Option("--all", help="Also the presets without a key.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List your providers, and the presets that have a key."""
    found = list_providers(given.current_settings(), every_preset=every_preset)
    if as_json:
        print_json(found)
    elif found:
        from toh_cli.cli.provider_views import show_providers

        show_providers(found)
    else:
        say("No provider is set up. Run `toh login` or `toh providers add`; --all lists the presets.")


@app.command()
def show(provider: Name, as_json: JsonFlag = False) -> None:
    """Show one provider, without its key."""
    from toh_cli.cli.provider_views import show_provider

    (print_json if as_json else show_provider)(describe_provider(given.current_settings(), provider))


@app.command(context_settings=given.ALLOW_EXTRA_ARGS)
def add(
    context: typer.Context,
    id: Annotated[str | None, typer.Argument(metavar="NAME", help="What you will call it.")] = None,
    vendor: Vendor = None,
    base_url: BaseUrl = None,
    api: Api = None,
    auth: Auth = None,
    key_env: KeyEnv = None,
    key_stdin: KeyStdinFlag = False,
    oauth_client_id: ClientId = None,
    headers: Headers = None,
    models: Models = None,
    name: DisplayName = None,
    as_json: JsonFlag = False,
) -> None:
    """Add a provider. On a terminal it asks for what is missing."""
    from toh_cli.cli.guided_setup import add_with_questions, lacks_url
    from toh_cli.manage.providers import add_provider, draft_provider

    given.refuse_extra_args(context)
    fields = _settings_fields(context.params)
    interactive = given.can_ask() and not as_json
    if id is None and not interactive:
        raise TohError("USAGE", "The provider needs a name.", "See `toh providers add --help`.")
    draft = None if id is None or (interactive and lacks_url(id, fields)) else draft_provider(id, fields)
    key = given.key_from_stdin() if key_stdin else None
    if draft is None or (interactive and draft.lacks_key and key is None):
        add_with_questions(id, fields, key)
        return
    given.say_notes(*given.with_client(lambda client: add_provider(client, draft, key)))
    if as_json:
        show(draft.provider.id, as_json)


@app.command(context_settings=given.ALLOW_EXTRA_ARGS)
def edit(
    context: typer.Context,
    provider: Name,
    vendor: Vendor = None,
    base_url: BaseUrl = None,
    api: Api = None,
    auth: Auth = None,
    key_env: KeyEnv = None,
    key_stdin: KeyStdinFlag = False,
    oauth_client_id: ClientId = None,
    headers: Headers = None,
    models: Models = None,
    name: DisplayName = None,
) -> None:
    """Change a provider. An empty value, as in --key-env '' or --header 'K:', removes a setting."""
    import asyncio

    from toh_cli.manage.providers import edit_provider

    given.refuse_extra_args(context)
    fields = _settings_fields(context.params)
    if not fields and not key_stdin:
        raise TohError("USAGE", "Say what to change.", "See `toh providers edit --help`.")
    key = given.key_from_stdin() if key_stdin else None
    given.say_notes(f"Changed {provider}.", *asyncio.run(edit_provider(provider, fields, key)))


@app.command()
def remove(provider: Name, yes: YesFlag = False) -> None:
    """Remove a provider and its stored key."""
    from toh_cli.manage.providers import check_removable, remove_provider

    check_removable(provider)
    confirm(f"Remove {provider}, with its key and its models' settings?", yes)
    given.say_notes(
        f"Removed {provider}.", *given.with_client(lambda client: remove_provider(client, provider))
    )


@app.command()
def enable(provider: Name) -> None:
    """Turn a provider back on."""
    from toh_cli.manage.providers import set_enabled

    set_enabled(provider, True)
    say(f"{provider} is enabled.")


@app.command()
def disable(provider: Name) -> None:
    """Turn a provider off, keeping its settings and key."""
    from toh_cli.manage.providers import set_enabled

    set_enabled(provider, False)
    say(f"{provider} is disabled.")


@app.command("test")
def try_(
    provider: Name,
    model: Annotated[
        str | None, typer.Option("--model", "-m", metavar="ID", help="The model to try.")
    ] = None,
    tools: Annotated[bool, typer.Option("--tools", help="Also prove that it can call a tool.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Try the endpoint, the key, the model list and a tiny reply. Exits with the error's status."""
    from toh_cli.cli.provider_views import show_smoke_test
    from toh_cli.manage.endpoints import smoke_test

    settings = given.current_settings()
    result = given.with_client(lambda client: smoke_test(client, settings, provider, model, tools=tools))
    (print_json if as_json else show_smoke_test)(result)
    if result.error:
        if not as_json:
            say(f"toh: {provider} does not work ({result.error.reason}).\n{result.error.hint}")
        raise typer.Exit(result.error.exit_status)


@app.command("import")
def import_(
    source: Annotated[str, typer.Argument(help="claude-code, codex, opencode, pi, cc-switch, a file, or -.")],
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Copy providers and their keys from another program, or from an export."""
    import asyncio

    from toh_cli.cli.guided_setup import with_prompter
    from toh_cli.cli.provider_views import show_plan
    from toh_cli.manage.importing import apply_import, plan_import
    from toh_cli.manage.setup import ask_missing_keys

    plan = asyncio.run(plan_import(source))
    if plan.providers:
        show_plan(plan, stderr=as_json)
    given.say_notes(*plan.notes)
    count = plural(len(plan.providers), "provider")
    if plan.providers:
        confirm(f"Import {count}?", yes)
    keys = (
        with_prompter(lambda prompter: ask_missing_keys(prompter, plan.lacking_keys))
        if given.can_ask()
        else None
    )
    notes = asyncio.run(apply_import(plan, keys)) if plan.providers or plan.is_export else []
    given.say_notes(f"Imported {count}." if plan.providers else "There is nothing new to import.", *notes)
    if as_json:
        settings = given.current_settings()
        print_json([describe_provider(settings, each.draft.provider.id) for each in plan.providers])


@app.command()
def export(as_json: Annotated[bool, typer.Option("--json", help="It is always JSON.")] = True) -> None:
    """Print your providers, without any key, for `toh providers import`."""
    from toh_cli.manage.importing import export_providers

    typer.echo(export_providers(given.current_settings()))


def _settings_fields(options: Mapping[str, Any]) -> Json:
    """The options that `add` and `edit` share, as the keys of a settings table. None removes a key."""
    from toh_cli.manage.providers import parse_header

    fields: Json = {key: options[key].strip() or None for key in _TEXT_OPTIONS if options[key] is not None}
    if options["headers"]:
        fields["headers"] = dict(map(parse_header, options["headers"]))
    if options["models"]:
        fields["models"] = {model.strip(): {} for model in options["models"]}
    return fields
