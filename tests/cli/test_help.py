import pytest
import typer

from toh_cli.cli.commands import app
from toh_cli.cli.flags import COMMANDS
from toh_cli.core import __version__


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_of_a_narrow_terminal_spells_out_every_option(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "60")
    command = typer.main.get_command(app).get_command(None, name)
    subcommands = getattr(command, "commands", {}).items()
    for words, each in [([], command), *(([word], each) for word, each in subcommands)]:
        shown = cli(name, *words, "--help").out.replace(",", " ").split()
        options = [
            option for option in each.params if option.param_type_name == "option" and not option.hidden
        ]
        assert [spelling for option in options for spelling in option.opts if spelling not in shown] == []


def test_help_and_version_as_words_are_not_sent_to_the_model(cli):
    assert cli("help").out == cli("--help").out
    assert cli("help", "mcp", "add").out == cli("mcp", "add", "--help").out
    assert cli("version").out == cli("-V").out == f"toh {__version__}\n"


def test_a_list_takes_its_options_before_or_after_its_name(cli):
    for group in ("providers", "models"):
        listed = cli(group, "--all", "--json").json
        assert listed
        assert cli(group, "list", "--all", "--json").json == listed
        assert cli(group, "--all", "--json", "list").json == listed


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("mcp", "needs one of: add, list, remove, login, logout."),
        ("mcp add a npx -y b", "Put -- before the"),
        ("mcp add a -e A=b -- npx", "mcp add --help"),
    ],
)
def test_a_usage_error_says_what_to_type(cli, line, advice):
    assert advice in cli(*line.split(), status=2).err
