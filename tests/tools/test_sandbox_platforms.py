"""What the sandbox needs on systems other than the one that runs the tests."""

from pathlib import Path

from support.program import needs

from toh_cli.tools import sandbox
from toh_cli.tools.process import Launch
from toh_cli.tools.sandbox import Seatbelt
from toh_cli.tools.sandbox.layout import Layout


def test_macos_allows_loopback_terminals_and_a_bare_mktemp(monkeypatch):
    monkeypatch.setattr("os.confstr", lambda _: "/private/var/folders/x/T/")
    launch = Launch(["true"], Path("/work"), {})
    Seatbelt().confine(launch, Layout(Path("/t"), True, {}), background=False)
    profile = launch.arguments[2]
    name = next(each for each in launch.arguments if each.endswith("=/private/var/folders/x/T"))[2:4]
    assert f'(allow file-write* (subpath (param "{name}")))' in profile
    for need in ('(remote ip "localhost:*")', "/dev/ttys", "kern.grade_cputype", "cfprefsd"):
        assert need in profile


@needs("bwrap")
def test_ubuntu_is_told_which_apparmor_profile_to_load(workspace, tmp_path, monkeypatch):
    (switch := tmp_path / "switch").write_text("1\n")
    monkeypatch.setattr(sandbox, "_APPARMOR_SWITCH", switch)
    assert "apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict" in sandbox.Bubblewrap(workspace).remedy
