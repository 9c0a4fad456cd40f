"""The plain parts of the editor and the footer."""

import json
import os
import re
from pathlib import Path

import pytest
import textual
from support.chat import says
from support.chat_screen import chat_screen
from support.chat_view import plain_chat, text_in
from support.program import KEY
from textual import events

from toh_cli.core.errors import TohError
from toh_cli.core.events import Retrying
from toh_cli.core.messages import Image, Note, Text, UserMessage
from toh_cli.tui.dialogs import Menu, MenuItem
from toh_cli.tui.drafts import History, PasteStore
from toh_cli.tui.editor import best_paths, word_to_complete
from toh_cli.tui.external import copy_with_helper, edit_text
from toh_cli.tui.pickers import Option, Picker
from toh_cli.tui.run import _PALETTE_NAMES, as_pressed, plain_draft, textual_defaults
from toh_cli.tui.status import Activity, FooterInfo, current_branch, footer_rows
from toh_cli.tui.terminal import KeyReader

IMAGE = Image("sha256:1", "image/png", 1, 1, 1, "shot[1].png")


def read(*chunks):
    reader = KeyReader()
    found = [event for chunk in chunks for event in reader.feed(chunk)]
    return [[event.text] if isinstance(event, events.Paste) else event.key for event in found]


@pytest.mark.parametrize(
    ("sent", "key"),
    [
        (b"\r", "enter"),
        (b"\n", "ctrl+j"),
        (b"\x1b\r", "alt+enter"),
        (b"\x1b[13;3u", "alt+enter"),
        (b"\x1b[13;2u", "shift+enter"),
        (b"\x1b[27;2;13~", "shift+enter"),
    ],
)
def test_enter_is_told_from_its_kin_in_every_encoding(sent, key):
    assert read(sent) == [key]


@pytest.mark.parametrize(
    ("chunks", "keys"),
    [
        ([b"\x1b/q"], ["escape", "slash", "q"]),
        ([b"\x1b", b"no"], ["escape", "n", "o"]),
        ([b"\x1b\x03"], ["escape", "ctrl+c"]),
        ([b"\x1b", b"[A"], ["up"]),
        ([b"\x1bd\x1b[A"], ["alt+d", "up"]),
    ],
)
def test_an_escape_is_not_lost_to_the_keys_behind_it(chunks, keys):
    assert read(*chunks) == keys


def test_the_terminals_background_is_no_key_wherever_its_report_is_split():
    data = b"a\x1b]11;rgb:1e1e/2020/ffff\x1b\\b"
    for cut in range(1, len(data)):
        reader = KeyReader()
        found = [*reader.feed(data[:cut]), *reader.feed(data[cut:]), *reader.tick()]
        assert sorted(getattr(each, "key", None) or each.colour.hex for each in found) == [
            "#1E20FF",
            "a",
            "b",
        ]


def test_of_what_was_typed_ahead_one_line_is_sent_and_several_are_not():
    assert [as_pressed(keys) for keys in (b"hi\n\0", b"a\nb\n")] == [b"hi\r\x04", b"a\nb\n"]


def test_a_pause_at_the_first_frame_tells_esc_from_alt():
    bursts = [b"\x1b", b"c\x1bc\x1b", b"\r\x1b[200~a\x1b", b"[201~\x1b", b""]
    found = [getattr(each, "key", None) or each.text for each in KeyReader().replay(bursts)]
    assert found == ["escape", "c", "alt+c", "escape", "enter", "a", "escape"]


def test_the_first_frame_shows_only_what_it_is_sure_of():
    typed = ["\x7fab\x7f世界\x7f".encode(), "a世".encode()[:-1], b"ab\x1b[Dc", b"sent\rnext"]
    assert [*map(plain_draft, typed)] == ["a世", "a", "ab", "sent"]


def test_a_paste_is_one_event_whatever_it_holds_and_wherever_it_is_split():
    text = "\x1b[31mred, for more than thirty-two\rcharacters \x1b\r 世界\r"
    data = b"a\x1b[200~" + text.encode() + b"\x1b[201~b"
    for cut in range(len(b"a\x1b[200~"), len(data)):
        assert read(data[:cut], data[cut : cut + 1], data[cut + 1 :]) == ["a", [text], "b"]


def test_text_from_an_input_method_arrives_whole():
    assert read(b"\x1b[0;;19990:30028u") == read("世界".encode()[:2], "世界".encode()[2:]) == ["世", "界"]


def test_a_modifier_alone_is_no_key():
    assert read(b"\x1b[57442;5u\x1b[99;5u\x1b[57441;2u\x1b[57;2;40u") == ["ctrl+c", "left_parenthesis"]


def test_garbled_input_does_not_stop_the_keyboard():
    assert read(b"\xff", b"\x1b[99999999u", b"a")[-1] == "a"


def test_iterm_goes_without_the_kitty_protocol_unless_the_user_chose():
    name = "TEXTUAL_DISABLE_KITTY_KEY"
    assert textual_defaults({"TERM_PROGRAM": "iTerm.app"})[name] == "1"
    assert name not in textual_defaults({"TERM_PROGRAM": "iTerm.app", name: "0"})
    assert name not in textual_defaults({"TERM_PROGRAM": "kitty"})


def test_textual_has_the_private_names_that_the_chat_uses_and_needs_no_more_of_its_palette():
    source = "".join(file.read_text() for file in Path(textual.__file__).parent.glob("*.py"))
    assert "app._handle_exception(error)" in source
    imported = ", ".join(re.findall(r"(?m)^from textual\.command import (.*)", source)).split(", ")
    assert set(imported) == set(_PALETTE_NAMES.split())


def test_browsing_the_history_keeps_the_draft(workspace):
    history = History(workspace)
    for prompt in ("one", "two", "one"):
        history.add(prompt)
    assert [history.step(1, "draft"), history.step(1, "one"), history.step(1, "two")] == ["one", "two", None]
    assert [history.step(-1, "two"), history.step(-1, "one"), history.step(-1, "")] == ["one", "draft", None]


async def test_the_history_is_shared_by_runs_in_a_folder_and_holds_no_key(server, workspace, tmp_path):
    other = History(workspace)
    async with plain_chat() as chat:
        chat.remember(f"my key is {KEY}")
    for prompt in ("sk-" + "a1" * 20, "/login deepseek hunter2", "/quit", "a prompt"):
        other.add(prompt)
    other.save()
    assert History(workspace).prompts == ["my key is [redacted]", "a prompt"]
    assert History(tmp_path).prompts == []


def test_the_history_is_bounded_and_leaves_a_newer_file_alone(workspace, home):
    history = History(workspace)
    for letter in "abcdeHfg":
        history.add(letter * (900_000 if letter == "H" else 100_000))
    history.save()
    assert "".join(prompt[0] for prompt in History(workspace).prompts) == "bcdefg"
    [file] = (home / "history").glob("*.json")
    file.write_text('{"version": 2, "prompts": {}}')
    history.add("more")
    with pytest.raises(TohError, match="newer toh"):
        history.save()
    assert json.loads(file.read_text())["version"] == 2


def test_tags_stand_for_long_pastes_and_attachments():
    pastes, long = PasteStore(), "line\n" * 50
    draft = f"{pastes.fold('short')} {pastes.fold(long)} {pastes.attach(IMAGE)}"
    assert draft == "short [Paste 1: 50 lines] [Image 1: shot1.png]"
    assert pastes.unfold(draft) == f"short {long} [Image 1: shot1.png]"
    assert (pastes.attached_to(draft), pastes.attached_to("short")) == ([IMAGE], [])


def test_a_stored_prompt_becomes_a_draft_with_its_attachments():
    pastes = PasteStore()
    parts = (Note("for the model"), Text("see @a.py [Image 7: shot1.png]"), IMAGE, Note("x", "a.py (1 line)"))
    draft = pastes.draft_of(UserMessage(parts))
    assert (draft, pastes.attached_to(draft)) == ("see @a.py [Image 1: shot1.png]", [IMAGE])


def test_files_are_ranked_by_how_their_name_matches():
    paths = ["docs/pager.md", "parser/a.py", "src/sparse.py", "src/parser.py", "other.py"]
    assert best_paths("PAR", paths, 9) == ["src/parser.py", "src/sparse.py", "parser/a.py", "docs/pager.md"]
    assert best_paths("[^\\", ["a[b^c\\d", "e"], 9) == ["a[b^c\\d"]


@pytest.mark.parametrize(
    ("draft", "word"),
    [("/re", "/re"), ("/usr/b", ""), ("a /re", ""), ("see @sr", "@sr"), ("看@sr", "@sr"), ("me@host", "")],
)
def test_only_commands_and_mentions_are_completed(draft, word):
    assert word_to_complete(draft, draft) == word


async def test_a_picker_narrows_by_words_then_by_letters_and_takes_free_text():
    options = [Option(n, label, group="Fruit") for n, label in enumerate(["red apple", "pear", "apple"])]
    picker = Picker("Pick", options, extra=lambda typed: [Option(typed, f"use {typed}")])
    for typed, values in (("apple red", [0]), ("pr", [1]), ("fruit", [0, 1, 2]), ("zz", [])):
        picker.typed(typed)
        assert [option.value for option in picker.shown] == [*values, typed]
    picker.typed("apple")
    picker.press("enter")
    assert picker.answer.result() == 2


async def test_a_long_question_says_what_it_leaves_out_and_scrolls_to_its_end():
    menu = Menu("Read", ["\n".join(f"line {n}" for n in range(30))], [MenuItem("y", "Yes", True)])
    above, below = menu.draw(60, 12)
    assert len(above) + len(below) == 12
    assert "↓ 21 more lines" in text_in(above)
    for _ in range(3):
        menu.press("pagedown")
    assert "line 29\n  ↑ 21 lines above" in text_in(menu.draw(60, 12).above)


def test_a_retry_is_counted_down():
    activity = Activity()
    activity.update(Retrying(2, 600.0, TohError("SERVER", "Down.").failure))
    assert "Retry 2 in " in text_in([activity.row(80)])


def test_the_footer_drops_the_least_useful_stats_first(home):
    figures = {
        "context_tokens": 12_300,
        "context_window": 128_000,
        "cache_hit_rate": 0.94,
        "cost": 0.012,
        "speed": 85.0,
    }
    info = FooterInfo(folder=home.parent / "user/calc", branch="main", model="flash", mode="ask", **figures)
    assert text_in(footer_rows(info, 58)).split("\n") == [
        "  ~/calc (main)                                      flash",
        "  context 12.3k/128k (9%) · $0.012 · 94% cached   ask mode",
    ]
    assert text_in(footer_rows(info, 140)).endswith("94% cached · 85 tok/s · flash · ask mode")


def test_the_branch_is_read_through_a_worktrees_pointer(workspace):
    (workspace / ".git").write_text("gitdir: ../real\n")
    (workspace.parent / "real").mkdir()
    (workspace.parent / "real/HEAD").write_text("ref: refs/heads/fix/parser\n")
    assert current_branch(workspace) == "fix/parser"


async def test_a_copy_is_known_to_work_only_when_a_local_helper_says_so(workspace, monkeypatch):
    assert not await copy_with_helper("text", dict(os.environ))
    for name in ("xclip", "pbcopy"):
        (workspace / name).write_text("#!/bin/sh\n/bin/cat > copied")
        (workspace / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(workspace))
    monkeypatch.setenv("DISPLAY", ":99")
    assert await copy_with_helper("世界", dict(os.environ))
    assert (workspace / "copied").read_text() == "世界"
    monkeypatch.setenv("SSH_CONNECTION", "from afar")
    assert not await copy_with_helper("text", dict(os.environ))


async def test_an_editor_that_fails_changes_nothing(monkeypatch):
    monkeypatch.setenv("EDITOR", "false")
    with pytest.raises(TohError, match="status 1"):
        await edit_text("draft", dict(os.environ))


async def test_a_name_with_a_narrow_space_is_completed_and_attached(server, workspace):
    (workspace / "Shot 1\u202fPM.txt").write_text("its text")
    server.play(says("Seen."))
    async with chat_screen() as screen:
        await screen.type("@Sho")
        await screen.shows("PM.txt")
        await screen.press("tab")
        await screen.shows('PM.txt"')
        await screen.press("enter")
        await screen.shows("Seen.")
    assert "its text" in str(server.posts[0].json)


async def test_text_is_read_back_as_the_editor_saved_it(workspace, monkeypatch):
    (workspace / "saved").write_text("é\nb\n", "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("VISUAL", "cp saved")
    assert await edit_text("old", dict(os.environ)) == "é\nb"
