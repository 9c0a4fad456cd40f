import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat import call, calls, says
from support.chat_view import plain_chat, say, settled

from toh_cli.core.messages import AssistantMessage, Origin, Text, UserMessage
from toh_cli.sessions import store
from toh_cli.sessions.session import Session

ORIGIN = Origin("deepseek", "responses", "deepseek-flash")


def add_turn(session, name):
    session.append(
        UserMessage((Text(f"ask {name}"),), name), AssistantMessage((Text(f"answer {name}"),), ORIGIN)
    )


@pytest.fixture
def forked(workspace):
    """one, then two and three; then back, and four."""
    session = store.new_session(workspace)
    for name in ("one", "two", "three"):
        add_turn(session, name)
    session.rewind("two")
    add_turn(session, "four")
    session.close()
    return session


@settings(max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["add", "add", "rewind", "switch"]), st.integers(0, 99))))
def test_every_turn_can_be_reached_with_the_history_that_it_had(moves):
    session, path, paths = Session("id", None), [], {}
    for move, number in moves:
        if move == "add":
            add_turn(session, name := str(len(paths)))
            path = paths[name] = [*path, name]
        elif move == "rewind" and path:
            session.rewind(path[number % len(path)])
            path = path[: number % len(path)]
        elif paths:
            session.switch(name := str(number % len(paths)))
            path = paths[name]
        assert [each.text for each in session.context] == [
            f"{w} {n}" for n in path for w in ("ask", "answer")
        ]
    assert {turn.id for *_, turn in session.tree().outline()} == paths.keys()


def test_export_follows_the_current_branch_and_search_leads_to_the_others(cli, forked):
    exported = cli("sessions", "export", forked.id, "--json").json
    assert [each.get("turn") for each in exported["messages"][::2]] == ["one", "four"]
    assert exported["other_branches"] == ["three"]
    assert [hit["branch"] for hit in cli("sessions", "search", "answer two", "--json").json] == ["three"]
    assert [hit["branch"] for hit in cli("sessions", "search", "answer", "--json").json] == [None]
    other = cli("sessions", "export", forked.id, "--branch", "three").out
    assert ("answer two" in other, "answer four" in other) == (True, False)
    assert "three" in cli("sessions", "export", forked.id, "--branch", "five", status=2).err


def test_a_switch_lasts_and_a_withdrawn_prompt_is_no_branch(forked, workspace):
    forked.switch("three")
    forked.append(UserMessage((Text("refused"),), "five"))
    forked.rewind("five")
    forked.close()
    reopened = store.read_session(store.find_session(forked.id))
    assert reopened.context[-1].text == "answer three"
    outline = [(depth, starts, turn.id) for depth, starts, turn in reopened.tree().outline()]
    assert outline == [(0, False, "one"), (1, True, "two"), (1, False, "three"), (1, True, "four")]


async def test_the_chat_switches_the_conversation_and_the_files(server, workspace, configure):
    configure("[chat]\ntitles = false\n")

    async def write(name):
        server.play(calls(call("write", path=name, content=name)), says(f"Wrote {name}."))
        await say(chat, f"write {name}")

    async def go(command, name):
        chat.submit(command)
        await chat.view.answer(f"write {name}")
        await chat.view.press("y")
        await settled(chat)
        chat.view.draft = ""

    async with plain_chat(mode="auto") as chat:
        for name in "abd":
            await write(name)
        await go("/rewind", "d")
        await write("c")
        await go("/rewind", "b")  # This takes b and c back together.
        await write("e")
        await go("/tree", "d")
        assert sorted(path.name for path in workspace.iterdir()) == ["a", "b", "d"]
        await write("f")
    sent = json.dumps(server.posts[-1].json["messages"])
    assert [name for name in "abcde" if f"Wrote {name}." in sent] == ["a", "b", "d"]


def test_an_excerpt_holds_the_match_after_letters_that_fold_to_two(cli, workspace):
    session = store.new_session(workspace)
    add_turn(session, "one")
    add_turn(session, f"{'Straße ' * 100}needle")
    session.close()
    assert cli("sessions", "search", "NEEDLE", "--json").json[0]["excerpt"].endswith("Straße needle")
