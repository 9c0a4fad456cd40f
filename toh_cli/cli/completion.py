"""Answers the scripts in `completions/`, which run `toh --complete WORD...` with the line so far."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from toh_cli.cli.flags import COMMANDS
from toh_cli.config.project import settings_for
from toh_cli.config.settings import Settings
from toh_cli.core.errors import TohError
from toh_cli.core.text import one_line

Candidates = Iterable[tuple[str, str]]  # Values, each with a description that can be empty.
Given = dict[str, Any]  # The values on the line so far, by parameter name.

_DESCRIPTION_WIDTH = 70


def complete(program: Any, words: list[str]) -> int:
    """Print what the last word could become, one to a line. With none, the shell offers files."""
    *before, typed = words or [""]
    with suppress(TohError, OSError):  # Broken settings must not put an error into the user's line.
        for value, description in _candidates(program, before, typed):
            if value.startswith(typed) and value.isprintable():
                print(f"{value}\t{one_line(description, _DESCRIPTION_WIDTH)}".rstrip("\t"))
    return 0


def _candidates(program: Any, before: list[str], typed: str) -> Candidates:
    name, *words = before if before and before[0] in COMMANDS else ["chat", *before]
    command = program.get_command(None, name)
    subcommands = getattr(command, "commands", {})
    if chosen := next((word for word in words if word in subcommands), None):
        command, subcommands, words = subcommands[chosen], {}, words[words.index(chosen) + 1 :]
    open_option = _option_with_value(command, words[-1]) if words else None
    given = command.make_context(name, words[:-1] if open_option else words, resilient_parsing=True).params
    if open_option:
        return _values(open_option, name, given, typed)
    spelling, equals, value = typed.partition("=")
    if equals and (option := _option_with_value(command, spelling)):
        return ((f"{spelling}={each}", about) for each, about in _values(option, name, given, value))
    if typed.startswith("-"):
        return _options(command)
    if subcommands:
        return ((word, each.help) for word, each in subcommands.items() if not each.hidden)
    arguments = (each for each in command.params if each.param_type_name == "argument")
    argument = next((each for each in arguments if not given.get(each.name)), None)
    return _values(argument, name, given, typed) if argument else ()


def _option_with_value(command: Any, spelling: str) -> Any:
    options = (each for each in command.params if each.param_type_name == "option" and not each.is_flag)
    return next((option for option in options if spelling in option.opts), None)


def _options(command: Any) -> Candidates:
    for option in command.params:
        if option.param_type_name == "option" and not option.hidden:
            spellings = (*option.opts, *option.secondary_opts)
            yield from ((each, option.help or "") for each in spellings if each.startswith("--"))
    yield "--help", "Show how to use it."


def _values(parameter: Any, command: str, given: Given, typed: str) -> Candidates:
    if choices := getattr(parameter.type, "choices", None):
        return ((str(choice), "") for choice in choices)
    is_option = parameter.param_type_name == "option"
    name = max(parameter.opts, key=len) if is_option else f"{command} {parameter.name}"
    source = _SOURCES.get(name)
    return source(given, typed) if source else ()


def _settings() -> Settings:
    return settings_for(Path.cwd())[0]


def _providers(_: Given, typed: str) -> Candidates:
    """The configured providers that match what is typed or, if none does, every preset."""
    from toh_cli.providers.auth import configured_providers
    from toh_cli.providers.provider import all_providers

    settings = _settings()
    configured = [provider for provider in configured_providers(settings) if provider.id.startswith(typed)]
    return ((provider.id, provider.name) for provider in configured or all_providers(settings))


def _vendors(_: Given, __: str) -> Candidates:
    from toh_cli.providers.provider import all_providers

    return ((provider.id, provider.name) for provider in all_providers(_settings()))


def _models(given: Given, typed: str) -> Candidates:
    from toh_cli.manage.models import list_models

    if provider := given.get("provider"):
        return ((each.model.id, each.model.name) for each in list_models(_settings(), provider=provider))
    provider = typed.partition("/")[0] if "/" in typed else None
    return ((each.reference, each.model.name) for each in list_models(_settings(), provider=provider))


def _sessions(_: Given, typed: str) -> Candidates:
    """This folder's sessions that match what is typed or, if none does, every session."""
    from toh_cli.sessions.store import list_sessions

    here = [info for info in list_sessions(Path.cwd()) if info.id.startswith(typed)]
    return ((info.id, info.title) for info in here or list_sessions())


def _import_sources(_: Given, __: str) -> Candidates:
    from toh_cli.manage.import_sources import PROGRAMS

    return ((name, "") for name in PROGRAMS)


# Where values come from, keyed by an option's spelling or by "COMMAND ARGUMENT".
_SOURCES: dict[str, Callable[[Given, str], Candidates]] = {
    **dict.fromkeys(("--provider", "logout provider", "providers provider"), _providers),
    **dict.fromkeys(("--vendor", "login provider"), _vendors),
    **dict.fromkeys(("--model", "models reference"), _models),
    **dict.fromkeys(("--resume", "resume id", "sessions id"), _sessions),
    "providers source": _import_sources,
}
