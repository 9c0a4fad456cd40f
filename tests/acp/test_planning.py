"""Plans, the model's questions and `/btw`, in an editor."""

import asyncio

from acp import schema
from support.chat import call, calls, results, says
from support.editor import editor_in_process
from support.waiting import until

FORMS = schema.ClientCapabilities(
    elicitation=schema.ElicitationCapabilities(form=schema.ElicitationFormCapabilities())
)
PROPOSE = calls(call("exit_plan_mode", plan="# Step one"))
OPTIONS = [{"label": "A", "description": "The first"}, {"label": "B"}, {"label": "C"}]
QUESTIONS = [
    {"question": "Which one?", "options": OPTIONS},
    {"question": "Which ones?", "options": OPTIONS, "multi_select": True},
]
ASK = calls(call("ask_user_question", questions=QUESTIONS))


async def test_without_forms_plans_and_questions_are_requests_for_permission(server):
    server.play(ASK, PROPOSE, PROPOSE, says("Done."))
    async with editor_in_process() as editor:
        editor.answers = ["2", "3", "1", "done", "reject", "auto"]
        assert await editor.say("/plan add a file") == "end_turn"
    asked, sent_back, approved = results(server.posts[-1])
    assert asked == "Which one?\nAnswer: B\nWhich ones?\nAnswer: C; A"
    assert ("sent the plan back" in sent_back, "approved the plan" in approved) == (True, True)
    shown, options = editor.questions[-1]
    assert shown.content[0].content.text == "# Step one"
    assert [option.option_id for option in options] == ["ask", "auto", "reject"]
    assert {each.tool_call_id: each.kind for each in editor.of("tool_call")}[
        shown.tool_call_id
    ] == "switch_mode"
    assert [update.current_mode_id for update in editor.of("current_mode_update")] == ["plan", "auto"]


async def test_forms_take_the_users_words_and_an_edited_plan(server):
    server.play(ASK, ASK, PROPOSE, says("Done."))
    async with editor_in_process(FORMS) as editor:
        assert await editor.say("/plan") == "end_turn"
        filled = {"choice_1": "B", "choice_2": ["A", "C"], "words_2": "and D"}
        editor.answers = [filled, None, "edit", {"plan": "My own"}, "ask"]
        assert await editor.say("add a file") == "end_turn"
    asked, declined, approved = results(server.posts[-1])
    assert asked == "Which one?\nAnswer: B\nWhich ones?\nAnswer: A; C; and D"
    assert (declined[:23], approved[:6]) == ("The user did not answer", "My own")
    fields = editor.forms[0].requested_schema.properties
    assert [fields[name].type for name in ("choice_1", "choice_2")] == ["string", "array"]
    assert editor.forms[2].requested_schema.properties["plan"].default == "# Step one"


async def test_a_side_question_is_answered_while_a_plan_waits_and_a_cancel_approves_nothing(server):
    server.play(PROPOSE, says("Because."), says("Still planning."))
    async with editor_in_process() as editor:
        asked = asyncio.Event()

        async def cancel_later():
            await asked.wait()
            return await editor.cancel()

        editor.answers = [cancel_later]
        running = asyncio.create_task(editor.say("/plan add a file"))
        await until(lambda: editor.questions)
        assert await editor.say("/btw why?") == "end_turn"
        asked.set()
        assert await running == "cancelled"
        assert await editor.say("/btw and now?") == "end_turn"
    assert editor.text().split() == ["Because.", "Still", "planning."]
    assert [update.current_mode_id for update in editor.of("current_mode_update")] == ["plan"]


async def test_a_side_question_is_answered_under_a_check(server):
    server.play(says("Because."))
    async with editor_in_process(check="false") as editor:
        assert await editor.say("/btw why?") == "end_turn"
    assert editor.text().strip() == "Because."
