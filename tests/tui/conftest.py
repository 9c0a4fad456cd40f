import pytest


@pytest.fixture(autouse=True)
def no_titles(configure):
    """A title is one more request, which only the tests of titles want to script."""
    configure("[chat]\ntitles = false\n")


@pytest.fixture(autouse=True)
def enter_delay(monkeypatch):
    """Sets how long a question must be visible before Enter counts. At first, every Enter does."""

    def set_delay(seconds):
        monkeypatch.setattr("toh_cli.render.approval._DELAY_SECONDS", seconds)

    set_delay(-60)
    return set_delay
