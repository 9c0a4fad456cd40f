import subprocess
import sys

import pytest
import typer
from support.chat import call, calls, says
from support.program import DEEPSEEK, KEY, toh

from toh_cli.cli.commands import app
from toh_cli.cli.flags import COMMANDS

BROKEN_FIND = """
import os
from toh_cli.__main__ import main
from toh_cli.tools.file_tools import FindTool

async def broken_run(*_):
    raise RuntimeError(os.environ["DEEPSEEK_API_KEY"])

FindTool.run = broken_run
main()
"""


def with_subcommands(command):
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from with_subcommands(subcommand)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_debug(name):
    for command in with_subcommands(typer.main.get_command(app).get_command(None, name)):
        assert [parameter.opts for parameter in command.params].count(["--debug"]) == 1, command.name


@pytest.mark.parametrize("words", ["--debug config path", "config --debug path", "config path --debug"])
def test_debug_can_stand_anywhere(home, words):
    assert toh(*words.split()).stdout == f"{home}/config.toml\n"


@pytest.mark.parametrize("words", ["-C sub --debug --json", "--json --cwd=sub"])
def test_a_command_after_the_shared_options_is_not_sent_to_the_model(server, workspace, words):
    (workspace / "sub/.toh").mkdir(parents=True)
    (workspace / "sub/.toh/config.toml").write_text('[mcp.local]\ncommand = "true"')
    assert '"local"' in toh(*words.split(), "mcp", "list").stdout
    assert not server.posts


@pytest.mark.parametrize("debug", [["--debug"], []])
def test_debug_shows_the_traceback_of_a_tool_without_the_key(server, debug):
    server.play(calls(call("find", pattern="*")), says("ok"))
    command = [sys.executable, "-c", BROKEN_FIND, *DEEPSEEK, *debug, "go"]
    ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    assert ("in broken_run" in ran.stderr) == bool(debug)
    assert "RuntimeError: [redacted]" in ran.stderr
    assert KEY not in ran.stderr


def test_the_log_shows_an_escape_sequence_as_text(server):
    server.play(says("ok"))
    log = toh("--provider", "deepseek-official", "--model", "m\x1b[2J", "--debug", "go").stderr
    assert ("\x1b" in log, r"m\x1b[2J" in log) == (False, True)
