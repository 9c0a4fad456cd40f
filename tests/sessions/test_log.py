import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toh_cli.core.errors import TohError
from toh_cli.core.messages import AssistantMessage, Origin, Text, Usage, UserMessage
from toh_cli.sessions import store
from toh_cli.sessions.session import SessionLog, Summary
from toh_cli.sessions.store import search_sessions


def prompt(text):
    return UserMessage((Text(text),), turn=text)


def answer(text):
    return AssistantMessage(
        (Text(text),), Origin("p", "chat_completions", "m"), usage=Usage(output=1), cost=0.5
    )


def saved(folder, *entries):
    session = store.new_session(folder)
    session.append(*entries)
    session.close()
    return session


def texts(session_id):
    return [message.text for message in store.read_session(store.find_session(session_id)).context]


def test_a_log_is_private_and_nothing_is_written_before_the_first_entry(workspace):
    session = store.new_session(workspace)
    assert not store.list_sessions()
    session.append(prompt("one"))
    session.close()
    assert stat.S_IMODE(session.log.path.stat().st_mode) == 0o600


@pytest.mark.parametrize("damage", [b'{"type":"assi', b"\0" * 50, b"\xff\xfe\n", b"[]\n"])
def test_damage_is_passed_over_kept_and_never_glued_to_the_next_record(workspace, damage):
    path = saved(workspace, prompt("one")).log.path
    damaged = path.read_bytes() + damage
    path.write_bytes(damaged)
    session = store.open_session(path.stem, Path.cwd())
    assert session.log.damaged == 1
    session.append(prompt("two"))
    session.close()
    assert texts(path.stem) == ["one", "two"]
    assert path.read_bytes().startswith(damaged)


def test_records_on_both_sides_of_a_run_of_nul_bytes_are_loaded(workspace):
    path = saved(workspace, prompt("one"), answer("two"), prompt("three")).log.path
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:2], b"\0" * 99, *lines[2:]]))
    assert texts(path.stem) == ["one", "two", "three"]


def test_a_log_cut_anywhere_loads_every_record_before_the_cut(tmp_path):
    @settings(derandomize=True, database=None, deadline=None, max_examples=60)
    @given(
        st.lists(st.text(st.characters(exclude_categories=["Cs"])), min_size=1, max_size=5), st.floats(0, 1)
    )
    def check(words, share):
        log = SessionLog(tmp_path / "cut.jsonl")
        log.path.write_bytes(b"")
        for word in words:
            log.append(prompt(word))
        whole = log.path.read_bytes()
        kept = whole[: int(len(whole) * share)]
        log.path.write_bytes(kept)
        log.append(prompt("after"))
        log.close()
        complete = whole[: len(kept) + 1].count(b"\n")
        assert [entry.text for entry in log] == [*words[:complete], "after"]

    check()


def test_two_writers_cannot_share_a_session_but_a_reader_can(workspace):
    id = saved(workspace, prompt("one")).id
    first = store.open_session(id, Path.cwd())
    for second in (
        lambda: store.open_session(id, Path.cwd()),
        lambda: store.delete_session(store.find_session(id)),
    ):
        with pytest.raises(TohError, match="open in another toh"):
            second()
    assert texts(id) == ["one"]
    first.close()
    store.open_session(id, Path.cwd()).close()


def test_a_newer_format_is_refused_untouched(workspace):
    path = saved(workspace, prompt("one")).log.path
    newer = path.read_bytes().replace(b'"version":1', b'"version":2')
    path.write_bytes(newer)
    with pytest.raises(TohError, match="newer toh"):
        store.open_session(path.stem, Path.cwd())
    assert path.read_bytes() == newer


def test_a_rewind_reaches_past_a_summary_and_refunds_nothing(workspace):
    session = store.new_session(workspace)
    session.append(prompt("one"), answer("1"), prompt("two"), answer("2"), Summary((prompt("lead"),), 1))
    assert [message.text for message in session.context] == ["lead", "2"]
    session.rewind("two")
    session.append(prompt("three"))
    session.close()
    assert [message.text for message in session.context] == texts(session.id) == ["one", "1", "three"]
    assert store.read_session(store.find_session(session.id)).cost == 1.0


def test_a_fork_and_an_unstored_resume_leave_the_original_alone(workspace):
    original = saved(workspace, prompt("one"))
    fork = store.fork_session(original)
    fork.append(prompt("forked"))
    fork.close()
    store.open_session(original.id, Path.cwd(), stored=False).append(prompt("unstored"))
    assert (texts(original.id), texts(fork.id)) == (["one"], ["one", "forked"])
    assert len(store.list_sessions()) == 2


def test_an_unreadable_log_hides_no_other_session(workspace):
    unreadable, newest = saved(workspace, prompt("one")), saved(workspace, prompt("one more"))
    store.rename_session(unreadable, "Another title")
    os.utime(unreadable.log.path, (0, 0))
    for file in unreadable.log.path.parent.glob(f"{unreadable.id}.*"):
        file.chmod(0)
    as_user = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []

    def sessions(*arguments):
        command = [*as_user, sys.executable, "-m", "toh_cli", "sessions", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert "(unreadable)" in sessions("list").stdout
    assert newest.id[:8] in sessions("search", "one").stdout
    assert unreadable.log.path.name in sessions("show", unreadable.id).stderr


def test_sessions_are_found_by_folder_prefix_and_text(workspace, tmp_path):
    here = saved(workspace, prompt("about parsers"), answer("Use a STRASSE-proof LEXER"))
    elsewhere = saved(tmp_path, prompt("other"))
    store.rename_session(here, "A \x1b[31mnew\ntitle")
    assert store.newest_session_id(workspace) == here.id
    assert [info.title for info in store.list_sessions(workspace)] == ["A new title"]
    assert store.find_session(elsewhere.id[:8]).folder == str(tmp_path)
    assert [hit.session.id for hit in search_sessions("straße-proof lexer", store.list_sessions())] == [
        here.id
    ]
    for unknown in ("", "*", "../x"):
        with pytest.raises(TohError, match="no session"):
            store.find_session(unknown)


def test_a_lock_that_is_about_to_go_is_waited_for_and_a_lasting_one_is_not(workspace):
    id = saved(workspace, prompt("one")).id
    holder = store.open_session(id, Path.cwd())
    with pytest.raises(TohError, match="open in another toh"):
        store.open_session(id, Path.cwd())
    threading.Timer(0.02, holder.close).start()
    resumed = store.open_session(id, Path.cwd())
    resumed.close()
    assert resumed.context == [prompt("one")]
