import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.chat import says
from support.program import DEEPSEEK, installed

ROOT = Path(__file__).parents[2]


@pytest.fixture
def offered(cli, configure):
    configure('[providers.box]\nbase_url = "http://127.0.0.1:1"\nauth = "none"\nmodels."qwen:7b" = {}')
    return lambda line: [row.split("\t")[0] for row in cli("--complete", *line.split(" ")).out.splitlines()]


def test_the_scripts_are_fresh():
    built = runpy.run_path(ROOT / "scripts/build_completions.py")["scripts"]()
    assert {path.name: path.read_text() for path in (ROOT / "completions").iterdir()} == built


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--prov", ["--provider"]),
        ("--provider ", ["box"]),
        ("--provider=anth", ["--provider=anthropic"]),
        ("-m ", ["box/qwen:7b"]),
        ("chat hello --provider box --model ", ["qwen:7b"]),
        ("--mode r", ["read-only"]),
        ("models use deepseek/deepseek-f", ["deepseek/deepseek-flash"]),
        ("providers dis", ["disable"]),
        ("providers test ", ["box"]),
        ("providers --all test ", ["box"]),
        ("providers test box ", []),
        ("providers test box --model ", ["qwen:7b"]),
        ("providers import c", ["claude-code", "codex", "cc-switch"]),
        ("--attach ", []),
        ("--provider nobody -m ", []),
    ],
)
def test_the_line_so_far_decides_what_is_offered(offered, line, expected):
    assert offered(line) == expected


def test_session_ids_are_offered(offered, cli, server):

    server.play(says("ok"))

    id = cli(*DEEPSEEK, "hello", "--json").json["session_id"]
    assert offered("-r ") == offered("sessions show ") == [id]


SHELLS = {
    # Bash replaces only what follows the colon.
    "bash": (
        'source "$0/toh.bash"; COMP_LINE="toh -m box/qwen:7"; COMP_POINT=17; _toh toh 7; echo "$COMPREPLY"',
        "7b",
    ),
    "fish": ('source $argv[1]/toh.fish; complete -C "toh -m box/qwen:7"', "box/qwen:7b"),
    "zsh": (
        "compdef() {}; _describe() { print -r -- ${(P)2} };"
        'source "$0/_toh"; words=(toh -m box/); CURRENT=3; _toh',
        r"box/qwen\:7b:qwen:7b",
    ),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_each_shell_completes_an_id_with_a_colon(offered, monkeypatch, shell):
    installed(shell)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    script, expected = SHELLS[shell]
    said = subprocess.run(
        [shell, "-c", script, ROOT / "completions"], capture_output=True, text=True, check=True
    )
    assert said.stdout.split()[0] == expected
