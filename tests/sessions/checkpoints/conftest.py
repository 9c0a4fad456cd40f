from contextlib import closing

import pytest
from support.checkpoints import Turns

from toh_cli.sessions.checkpoints import baseline, scratch


@pytest.fixture
def turns():
    with closing(Turns()) as turns:
        yield turns


@pytest.fixture
def other_toh():
    with closing(Turns()) as turns:
        yield turns


@pytest.fixture
def quick_keeper(monkeypatch):
    monkeypatch.setattr(scratch, "KEEPER_GRACE", 0)


@pytest.fixture
def from_git(monkeypatch):
    """Even a small repository's files are not copied."""
    monkeypatch.setattr(baseline, "SMALL_REPOSITORY_BYTES", 0)
