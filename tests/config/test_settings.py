import stat

import pytest

from toh_cli.config.editing import editing_settings
from toh_cli.config.settings import load_settings
from toh_cli.core.errors import TohError

PASTED_KEY = "sk-pasted-0123456789abcdef"


def test_a_file_saved_on_windows_reads_like_a_clean_one(home):
    (home / "config.toml").write_bytes(b'\xef\xbb\xbfmode = "auto"  \r\n')
    assert load_settings().mode == "auto"


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("\nmode = ", "line 2"),
        ('mode = "yolo"', "read-only"),
        ('modle = "a/b"', "modle"),
        ("[providers.work]\nidle_timeout = -1", "providers.work.idle_timeout"),
        ("version = 2", "newer toh"),
        (f'[providers.work]\napi_key = "{PASTED_KEY}"', "toh login"),
        (f'[providers.work]\nauth = "{PASTED_KEY}"', "auth"),
    ],
)
def test_a_mistake_is_named_without_repeating_a_key(configure, toml, cause):
    configure(toml)
    with pytest.raises(TohError) as raised:
        load_settings()
    said = f"{raised.value.message} {raised.value.hint}"
    assert raised.value.reason == "CONFIG"
    assert "config.toml" in said
    assert cause in said
    assert PASTED_KEY not in said


def test_an_edit_keeps_comments_the_mode_and_a_link(home, tmp_path):
    real = tmp_path / "dotfiles.toml"
    real.write_text('# my note\nmode = "auto"  # careful\n')
    real.chmod(0o640)
    (home / "config.toml").symlink_to(real)
    with editing_settings() as document:
        document["model"] = "a/b"
    assert real.read_text() == '# my note\nmode = "auto"  # careful\nmodel = "a/b"\n'
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


def test_an_edit_adds_to_a_file_whose_last_line_has_no_end(configure):
    configure("chat.mouse = false")
    with editing_settings() as document:
        document["model"] = "a/b"
    assert (load_settings().chat.mouse, load_settings().model) == (False, "a/b")


def test_an_edit_that_would_break_the_file_is_not_saved(home, configure):
    configure('mode = "auto"')
    with pytest.raises(TohError), editing_settings() as document:
        document["mode"] = "yolo"
    assert (home / "config.toml").read_text() == 'mode = "auto"'
