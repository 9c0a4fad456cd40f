"""`toh providers`, `toh login` and `toh logout`."""

from functools import partial
from typing import Annotated, Any

import typer

from toh_cli.cli.commands import (
    JsonFlag,
    YesFlag,
    choices,
    current_settings,
    defer_to_subcommand,
    run,
    say_notes,
    with_client,
    with_flags,
)
from toh_cli.cli.flags import Flag
from toh_cli.cli.output import confirm, print_json, say
from toh_cli.config.settings import ProviderApi
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Json
from toh_cli.core.options import AuthKind
from toh_cli.core.text import plural

app, login_app, logout_app = (typer.Typer(add_completion=False) for _ in range(3))

Name = Annotated[str, typer.Argument(metavar="NAME", help="As `toh providers list` shows it.")]
KeyStdinFlag = Annotated[bool, typer.Option("--key-stdin", help="Read the key from standard input.")]

# Typer's own complaint about an extra argument would print it, and it is most likely a key.
_ALLOW_EXTRA_ARGS = {"allow_extra_args": True}
# The options of `toh providers add` and `edit`, keyed by the setting that each changes.
_FIELDS = {
    "vendor": Flag("--vendor", str, "KEY", "The preset that it is an account of."),
    "base_url": Flag("--base-url", str, "URL", "Such as https://llm.example.com/v1."),
    "api": Flag(
        "--api", ProviderApi, "API", f"{choices(ProviderApi)}. Default: the vendor's, else the first."
    ),
    "auth": Flag("--auth", AuthKind, "KIND", f"{choices(AuthKind)}. Default: the vendor's, else the first."),
    "key_env": Flag("--key-env", str, "VARIABLE", "The variable that holds the key."),
    "oauth_client_id": Flag("--oauth-client-id", str, "ID", "Your own OAuth app, for github-copilot."),
    "headers": Flag("--header", list[str], "'K: V'", "Repeatable. A secret is `${VARIABLE}`."),
    "models": Flag("--model", list[str], "ID", "Repeatable. A model that it does not list."),
    "name": Flag("--name", str, "TEXT", "A name to show."),
}


@login_app.command(context_settings=_ALLOW_EXTRA_ARGS)
def login(
    context: typer.Context,
    provider: Annotated[
        str | None, typer.Argument(metavar="[PROVIDER]", help="Provider name, such as deepseek.")
    ] = None,
    key_stdin: KeyStdinFlag = False,
    account: Annotated[
        bool, typer.Option("--account", help="Sign in instead: chatgpt, openrouter or github-copilot.")
    ] = False,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Do not try the key first.")] = False,
) -> None:
    """Store a provider's key, once the provider has accepted it, or sign in to an account."""
    from toh_cli.cli import guided_setup

    _refuse_extra_args(context)
    if account and key_stdin:
        raise TohError("USAGE", "--account signs in without a key.", "Leave out --key-stdin or --account.")
    guided_setup.log_in(provider, by_account=account, key_stdin=key_stdin, verify=not no_verify)


@logout_app.command()
def logout(
    provider: Annotated[str, typer.Argument(metavar="PROVIDER", help="Whose key or sign-in to remove.")],
) -> None:
    """Remove a provider's stored key, or sign out of its account."""
    from toh_cli.manage.login import log_out

    say_notes(*with_client(lambda client: log_out(client, current_settings(), provider)))


@app.callback(invoke_without_command=True, help="Add, change, test and import providers. Alone, list them.")
@app.command("list")
def list_(
    context: typer.Context,
    every_preset: Annotated[bool, typer.Option("--all", help="Also the presets without a key.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List your providers, and the presets that have a key."""
    if defer_to_subcommand(context):
        return
    from toh_cli.manage.models import list_providers

    found = list_providers(current_settings(), every_preset=every_preset)
    if as_json:
        print_json(found)
    elif found:
        from toh_cli.cli.views import show_providers

        show_providers(found)
    else:
        say("No provider is set up. Run `toh login` or `toh providers add`; --all lists the presets.")


@app.command()
def show(provider: Name, as_json: JsonFlag = False) -> None:
    """Show one provider, without its key."""
    from toh_cli.cli.views import show_provider
    from toh_cli.manage.models import describe_provider

    (print_json if as_json else show_provider)(describe_provider(current_settings(), provider))


@app.command(context_settings=_ALLOW_EXTRA_ARGS)
@with_flags({"": _FIELDS})
def add(
    context: typer.Context,
    id: Annotated[str | None, typer.Argument(metavar="NAME", help="What you will call it.")] = None,
    key_stdin: KeyStdinFlag = False,
    as_json: JsonFlag = False,
    **given: Any,
) -> None:
    """Add a provider. On a terminal it asks for what is missing."""
    from toh_cli.cli.guided_setup import add_with_questions, can_ask, key_from_stdin, lacks_url
    from toh_cli.manage.providers import add_provider, draft_provider

    _refuse_extra_args(context)
    fields, interactive = _settings_fields(given), can_ask() and not as_json
    if id is None and not interactive:
        raise TohError("USAGE", "The provider needs a name.", "See `toh providers add --help`.")
    draft = None if id is None or (interactive and lacks_url(id, fields)) else draft_provider(id, fields)
    key = key_from_stdin() if key_stdin else None
    if draft is None or (interactive and draft.lacks_key and key is None):
        add_with_questions(id, fields, key)
        return
    say_notes(*with_client(lambda client: add_provider(client, draft, key)))
    if as_json:
        show(draft.provider.id, as_json)


@app.command(context_settings=_ALLOW_EXTRA_ARGS)
@with_flags({"": _FIELDS})
def edit(context: typer.Context, provider: Name, key_stdin: KeyStdinFlag = False, **given: Any) -> None:
    """Change a provider. An empty value, as in --key-env '' or --header 'K:', removes a setting."""
    from toh_cli.cli.guided_setup import key_from_stdin
    from toh_cli.manage.providers import edit_provider

    _refuse_extra_args(context)
    if not ((fields := _settings_fields(given)) or key_stdin):
        raise TohError("USAGE", "Say what to change.", "See `toh providers edit --help`.")
    key = key_from_stdin() if key_stdin else None
    say_notes(f"Changed {provider}.", *run(edit_provider(provider, fields, key)))


@app.command()
def remove(provider: Name, yes: YesFlag = False) -> None:
    """Remove a provider and its stored key."""
    from toh_cli.manage.providers import check_removable, remove_provider

    check_removable(provider)
    confirm(f"Remove {provider}, with its key and its models' settings?", yes)
    say_notes(f"Removed {provider}.", *with_client(lambda client: remove_provider(client, provider)))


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
    from toh_cli.cli.views import show_smoke_test
    from toh_cli.manage.endpoints import smoke_test

    settings = current_settings()
    result = with_client(lambda client: smoke_test(client, settings, provider, model, tools=tools))
    (print_json if as_json else show_smoke_test)(result)
    if result.error:
        if not as_json:
            say(f"toh: {provider} does not work ({result.error.reason}).\n{result.error.hint}")
        raise typer.Exit(result.error.exit_status)


@app.command("import")
def import_(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="claude-code, codex, opencode, pi, cc-switch, a file, or -."),
    ],
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Copy providers and their keys from another program, or from an export."""
    from toh_cli.cli.guided_setup import can_ask, with_prompter
    from toh_cli.cli.views import show_import_plan
    from toh_cli.manage.importing import apply_import, plan_import
    from toh_cli.manage.models import describe_provider
    from toh_cli.manage.setup import ask_missing_keys

    plan = run(plan_import(source))
    if plan.providers:
        show_import_plan(plan, stderr=as_json)
    say_notes(*plan.notes)
    count = plural(len(plan.providers), "provider")
    if plan.providers:
        confirm(f"Import {count}?", yes)
    ask_keys = partial(ask_missing_keys, providers=plan.lacking_keys)
    keys = with_prompter(ask_keys) if can_ask() else None
    notes = run(apply_import(plan, keys)) if plan.providers or plan.is_export else []
    say_notes(f"Imported {count}." if plan.providers else "There is nothing new to import.", *notes)
    if as_json:
        settings = current_settings()
        print_json([describe_provider(settings, each.draft.provider.id) for each in plan.providers])


@app.command()
def export(as_json: Annotated[bool, typer.Option("--json", help="It is always JSON.")] = True) -> None:
    """Print your providers, without any key, for `toh providers import`."""
    from toh_cli.manage.importing import export_providers

    typer.echo(export_providers(current_settings()))


def _settings_fields(given: Json) -> Json:
    """The settings that the options give. An empty option becomes None, which removes the setting."""
    from toh_cli.manage.providers import parse_header

    fields: Json = {key: value.strip() or None for key, value in given.items() if isinstance(value, str)}
    if given["headers"]:
        fields["headers"] = dict(map(parse_header, given["headers"]))
    if given["models"]:
        fields["models"] = {model.strip(): {} for model in given["models"]}
    return fields


def _refuse_extra_args(context: typer.Context) -> None:
    if context.args:
        hint = "A key is never an argument: type it when asked, or pipe it in with --key-stdin."
        raise TohError("USAGE", f"`{context.command_path}` takes one name.", hint)
