"""Plans, the model's questions and `/btw`, on the chat's screen."""

from contextlib import nullcontext

import pytest
from support.chat import call, calls, delta, results, says
from support.chat_screen import chat_screen
from support.chat_view import plain_chat, say, settled
from support.server import Reply
from support.waiting import until

DOWN, LEFT = "\x1b[B", "\x1b[D"


def options(*labels):
    return [{"label": label, "description": f"All about {label}. " * 12} for label in labels]


@pytest.mark.parametrize("edit", ["e\r", "\x07"])
async def test_a_plan_is_sent_back_edited_and_approved(server, monkeypatch, edit):
    monkeypatch.setenv("VISUAL", "sh -c 'echo Step two >> \"$0\"'")
    propose = calls(call("exit_plan_mode", plan="# Step one\n\n"))
    server.play(propose, propose, says("Done."))
    async with chat_screen(mode="auto") as screen:
        monkeypatch.setattr(screen.app, "suspended", nullcontext)
        await screen.press("shift+tab")
        await screen.shows("plan mode")
        await screen.type("add a file\r")
        await screen.shows("Carry out this plan?")
        await screen.type("you forgot the docs")
        await screen.shows("─ Send the plan back with this ─")
        await screen.type("\r")
        await until(lambda: len(server.posts) == 2 and screen.app.dock.question)
        await screen.type(edit)
        await screen.shows("Carry out your edited plan?")
        await screen.type("y\r")
        await screen.shows("Done.")
        await screen.shows("ask mode")
        await screen.shows("edited and approved\n\n  Step oneStep two")
    sent_back, approved = results(server.posts[2])
    assert "They said: you forgot the docs" in sent_back
    assert approved.startswith("# Step oneStep two")


async def test_questions_take_a_choice_several_choices_and_words(server):
    questions = [
        {
            "question": "Which store?",
            "header": "Store",
            "options": options("SQLite", "Redis", "Files", "None"),
        },
        {"question": "Which checks?", "options": options("Lint", "Types", "Tests"), "multi_select": True},
        {"question": "Which name?"},
    ]
    server.play(calls(call("ask_user_question", questions=questions)), says("Done."))
    async with chat_screen() as screen:
        await screen.type("go\r")
        for shown, keys in [
            ("Question 1 of 3 · Store", "\r"),
            ("Which checks?", LEFT),
            ("4  None", "2\r"),
            ("Which checks?", f" {DOWN}{DOWN} "),
            ("[x] Tests", "and a demo\r"),
            ("Which name?", "cache\r"),
        ]:
            await screen.shows(shown)
            await screen.type(keys)
        await screen.shows("│ Answer: cache")
        await screen.shows("Done.")
    answers = [line for line in results(server.posts[1])[0].splitlines() if line.startswith("Answer")]
    assert answers == ["Answer: Redis", "Answer: Lint; Tests; and a demo", "Answer: cache"]


async def test_the_markdown_of_questions_and_plans_is_drawn_and_names_keep_their_marks(server):
    choices = [{"label": "**All** of src/**/*.py", "description": "Not `a.py`"}, {"label": "__init__.py"}]
    ask = call("ask_user_question", questions=[{"question": "Which **`x` files**?", "options": choices}])
    server.play(calls(ask, call("exit_plan_mode", plan="**Goal:** `a`\n\n- **b**")), says("Done."))
    async with chat_screen((80, 40), typed=b"/plan go\r") as screen:
        await screen.shows("Which x files?\n\n❯ 1  All of src/**/*.py\n     Not a.py\n  2  __init__.py")
        await screen.type("1\r")
        await screen.shows("Carry out this plan?")
        await screen.type("n\r\x0f")
        await screen.shows("Done.")
        await screen.shows("exit_plan_mode Goal: a … · sent back")
        await screen.shows("• b")
        assert "**" not in screen.text().replace("src/**/", "")


async def test_an_early_enter_approves_no_plan_and_escape_keeps_planning(server, enter_delay):
    enter_delay(1000)
    server.play(calls(call("exit_plan_mode", plan="Step one")))
    async with chat_screen() as screen:
        await screen.type("/plan add a file\r")
        await screen.shows("Carry out this plan?")
        await screen.type("y\r")
        await screen.shows("Too soon")
        await screen.press("escape")
        await screen.shows("Interrupted")
        assert (screen.app.chat.agent.mode, len(server.posts)) == ("plan", 1)


async def test_going_back_to_a_planned_prompt_plans_again(server):
    server.play(says("Hi."), calls(call("exit_plan_mode", plan="Step one")), says("Done."), says("More."))
    async with plain_chat() as chat:
        await say(chat, "hello")
        chat.submit("/plan add a file")
        await chat.view.answer("auto")
        await settled(chat)
        await say(chat, "more")
        for draft, mode in [("more", "auto"), ("add a file", "plan")]:
            chat.view.draft = ""
            chat.submit("/rewind")
            await chat.view.press("enter")
            await settled(chat)
            assert (chat.view.draft, chat.agent.mode) == (draft, mode)


async def test_a_side_question_covers_an_approval_and_escape_cancels_only_it(server, workspace):
    touch = calls(call("bash", command="touch made"))
    server.play(touch, says("It makes a file."), Reply([delta(content="Slowly"), 30]), says("Done."))
    async with chat_screen() as screen:
        await screen.type("go\r")
        for question, answer in [("what is that?", "this is not kept"), ("why?", "Slowly")]:
            await screen.shows("Run this command?")
            await screen.type(f"/btw {question}\r")
            await screen.shows(answer)
            await screen.press("escape")
        await screen.shows("Run this command?")
        await screen.type("y\r")
        await screen.shows("Done.")
        assert "It makes" not in screen.text() + str(server.posts[-1].json)
    assert (workspace / "made").exists()


async def test_a_side_question_attaches_the_files_that_it_names(server, workspace):
    (workspace / "a.py").write_text("the_content")
    server.play(says("Yes."))
    async with plain_chat() as chat:
        chat.submit("/btw is @a.py like @b.py")
        assert "b.py (not found, not attached)" in await chat.view.question()
        await until(lambda: server.posts)
    assert "the_content" in server.posts[0].json["messages"][-1]["content"]


async def test_planning_with_attempts_on_says_how_to_turn_them_off(server):
    async with plain_chat(mode="auto", check="true", attempts=2) as chat:
        assert "/attempts off" in await say(chat, "/plan think")
