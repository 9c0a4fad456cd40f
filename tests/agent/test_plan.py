"""Plan mode, the model's questions, and `/btw`, from Python."""

import asyncio

import PIL.Image
import pytest
from support.agent import assert_calls_are_answered, assert_extends, new_agent, turn
from support.chat import call, calls, delta, results, says
from support.program import KEY
from support.server import Reply
from support.waiting import until

from toh_cli import Hooks, PlanResponse, TohError
from toh_cli.agent.agent import run_once
from toh_cli.core.events import Decision
from toh_cli.sessions.session import UsageRecord

PROPOSE = calls(call("exit_plan_mode", plan="1. Write a.txt"))
WRITE = call("write", path="a.txt", content="a")
QUESTIONS = [
    {"question": "Which store?", "header": "Store", "options": [{"label": "SQLite"}, {"label": "Redis"}]},
    {"question": "Which checks?", "options": [{"label": "Lint"}, {"label": "Types"}], "multiSelect": True},
]


def tools_in(request):
    return [tool["function"]["name"] for tool in request.json["tools"]]


def reviewer(*responses):
    left = list(responses)
    return lambda request: left.pop(0)


async def test_the_tools_are_offered_only_with_somebody_to_answer_and_in_every_mode(server):
    server.play(*[says("Hi.")] * 4)
    await turn(approve=lambda request: True)
    async with new_agent(answer=lambda request: None, review_plan=reviewer()) as agent:
        for agent.mode in ("full", "plan", "ask"):
            await agent.run("go")
    alone, before, planning, after = server.posts
    assert set(tools_in(before)) - set(tools_in(alone)) == {"ask_user_question", "exit_plan_mode"}
    assert_extends(before, planning)
    assert_extends(planning, after)
    assert "Plan mode is on" in planning.json["messages"][-1]["content"]
    assert "No longer in force: plan mode" in after.json["messages"][-1]["content"]
    with pytest.raises(ValueError, match="mode"):
        new_agent(mode="plan")


async def test_planning_changes_nothing_whatever_is_allowed(server, workspace):
    def deploy() -> None:
        (workspace / "deployed").touch()

    class AllowAll(Hooks):
        async def before_tool(self, turn, call):
            turn.decisions[call.id] = Decision("allow")

    attempts = WRITE, call("bash", command="touch b", unsandboxed=True), call("deploy")
    server.play(
        calls(*attempts, call("task", prompt="do it")),
        calls(*attempts),
        says("I could not."),
        says("A plan."),
    )
    options = {"allow": ["edit:*", "bash:*"], "approve": lambda request: True, "check": "touch checked"}
    events = await turn(
        "/plan add a file", tools=[deploy], hooks=[AllowAll()], review_plan=reviewer(), **options
    )
    assert [each.status for each in events.end.tool_calls] == ["denied", "denied", "denied", "ok"]
    assert all(each.startswith("Denied") for each in results(server.posts[2]))
    assert "exit_plan_mode" not in tools_in(server.posts[1])
    assert (events.end.text, events.end.check, list(workspace.iterdir())) == ("A plan.", None, [])
    assert server.posts[0].json["messages"][-1]["content"].startswith("add a file")


async def test_a_plan_is_sent_back_and_then_approved_as_edited(server, workspace):
    early = call("write", path="early.txt", content="a")
    server.play(PROPOSE, calls(call("ExitPlanMode", plan="v2"), early), calls(WRITE), PROPOSE, says("Done."))
    review = reviewer(PlanResponse(feedback="Add a test"), PlanResponse("auto", f"My own v3 {KEY}"))
    async with new_agent(review_plan=review) as agent:
        result = await agent.run("/plan add a file")
        assert (result.ok, agent.mode, result.files_changed) == (True, "auto", ["a.txt"])
    sent_back, approved, too_early, _, needless = results(server.posts[-1])
    assert "They said: Add a test" in sent_back
    assert "My own v3" in approved
    assert (too_early[:7], needless[:16]) == ("Not run", "Plan mode is off")
    assert "Permission mode: auto" in server.posts[2].json["messages"][-1]["content"]
    assert KEY not in agent.session.log.path.read_text()
    assert_extends(server.posts[1], server.posts[2])


async def test_the_approved_plan_survives_a_resume_and_compaction_on_its_own_branch(server):
    server.play(says("Hi."), PROPOSE, *(says(text) for text in ("Done.", "More.", "Summary.", "Yes.")))
    async with new_agent(review_plan=reviewer(PlanResponse("ask", "The edited plan"))) as agent:
        await agent.run("hello")
        await agent.run("/plan add a file")
    async with new_agent(resume=True) as agent:
        await agent.run("more " * 400)
        await agent.compact()
        await agent.run("and now?")
        system, *others = (str(message["content"]) for message in server.posts[-1].json["messages"])
        assert ("The edited plan" in system, "Plan mode is on" in system) == (True, False)
        assert "The edited plan" not in "".join(others)

        turns = [message.turn for message in agent.session.history() if getattr(message, "turn", "")]
        server.play(says("Elsewhere."), says("Back."))
        agent.session.rewind(turns[1])
        await agent.run("another way")
        assert "The edited plan" not in str(server.posts[-1].json)
        agent.session.switch(turns[-1])
        await agent.run("again")
        assert "The edited plan" in str(server.posts[-1].json)


async def test_a_session_resumes_planning_until_a_plan_is_approved(server):
    server.play(says("Which file?"), PROPOSE, says("Done."))
    assert (await turn("/plan")).reason == "USAGE"
    await turn("/plan add a file")
    review = reviewer(PlanResponse("auto"))
    for options, mode in [({"mode": None}, "ask"), ({"mode": "auto", "review_plan": review}, "auto")]:
        async with new_agent(resume=True, **options) as agent:
            assert agent.mode == mode
    async with new_agent(resume=True, mode=None, review_plan=review) as agent:
        assert agent.mode == "plan"
        await agent.run("a.txt")
    async with new_agent(resume=True, mode=None, review_plan=review) as agent:
        assert agent.mode == "ask"


async def test_a_side_question_finds_the_images_of_a_conversation_that_is_not_stored(
    server, workspace, configure
):
    PIL.Image.new("RGB", (8, 8)).save(workspace / "a.png")
    configure(f'[providers.gw]\nbase_url = "{server.url}"\nauth = "none"\nmodels.m.images = true\n')
    server.play(says("A square."), says("Black."))
    async with new_agent(model="gw/m", no_session=True) as agent:
        await agent.run("look", attach=["a.png"])
        await agent.btw("which colour?")
    assert_extends(*server.posts)


async def test_a_running_turn_is_told_that_planning_has_begun(server, workspace):
    def start_planning(event, agent):
        if event.type == "tool_call":
            agent.mode = "plan"

    server.play(calls(WRITE), says("A plan."))
    await turn(watch=start_planning)
    assert "Plan mode is on" in server.posts[1].json["messages"][-1]["content"]
    assert list(workspace.iterdir()) == []


async def test_a_command_file_named_plan_keeps_its_name(server, workspace):
    (folder := workspace / ".toh/commands").mkdir(parents=True)
    (folder / "plan.md").write_text("Think about $ARGUMENTS")
    server.play(says("Hm."))
    async with new_agent() as agent:
        await agent.run("/plan cats")
        assert (agent.mode, agent.session.context[0].text) == ("full", "Think about cats")


async def test_answers_reach_the_model_and_a_declined_question_is_no_answer(server):
    asked, answers = [], [["Redis", ["Lint", "and a smoke test"]], None]
    ask = calls(call("AskUserQuestion", questions=QUESTIONS))
    server.play(ask, ask, calls(call("ask_user_question", questions=[])), says("Done."))
    await turn(answer=lambda request: asked.append(request) or answers.pop(0))
    assert [question.multi_select for question in asked[0].questions] == [False, True]
    answered, declined, invalid = results(server.posts[-1])
    assert answered == "Which store?\nAnswer: Redis\nWhich checks?\nAnswer: Lint; and a smoke test"
    assert (declined[:23], invalid[:17]) == ("The user did not answer", "Invalid arguments")


async def test_a_side_question_in_mid_step_extends_the_prefix_and_stores_only_its_cost(server, workspace):
    server.play(calls(call("find", pattern="*"), WRITE), calls(WRITE), says("To add a file."), says("Done."))
    allowed = asyncio.get_running_loop().create_future()
    async with new_agent(mode="ask", approve=lambda request: allowed) as agent:
        running = asyncio.create_task(agent.run("go"))
        await until(lambda: len(agent.session.context) == 3)
        before = list(agent.session.log)
        assert await agent.btw("why?") == "To add a file."
        [added] = list(agent.session.log)[len(before) :]
        assert (type(added), added.usage.output, list(workspace.iterdir())) == (UsageRecord, 20, [])
        allowed.set_result(True)
        assert (await running).text == "Done."
    first, aside, again, last = server.posts
    assert_extends(first, aside)
    assert_extends(aside, again)
    assert_calls_are_answered(aside)
    assert "no result so far" in results(aside)[1]
    assert "why?" not in str(last.json)


async def test_a_side_question_as_a_prompt_and_its_failures(server):
    server.play(
        says("Hi."), says("A greeting."), says("Cut", finish="length"), Reply([delta(content="A"), 30])
    )
    async with new_agent() as agent:
        await agent.run("hello")
        context = [*agent.session.context]
        result = await agent.run("/btw what was that?")
        assert (result.text, result.usage.output) == ("A greeting.", 10)
        assert (await agent.run("/btw")).error.reason == "USAGE"
        with pytest.raises(TohError, match="cut off"):
            await agent.btw("and?")
        events = []
        asking = asyncio.create_task(agent.btw("slow?", events.append))
        await until(lambda: events)
        asking.cancel()
        await asyncio.wait([asking])
        assert (asking.cancelled(), agent.session.context) == (True, context)


@pytest.mark.parametrize("options", [{"check": "false"}, {"schema": {"type": "object"}}])
async def test_a_side_question_cannot_pass_for_a_checked_turn(server, options):
    server.play(says("Because."))
    async with new_agent(**options) as agent:
        assert ((await agent.run("/btw why?")).error.reason, server.posts) == ("USAGE", [])
        assert await agent.btw("why?") == "Because."


def test_a_single_turn_that_only_plans_has_not_passed_its_check(server):
    server.play(says("A plan."))
    result = run_once(lambda: new_agent(check="true", review_plan=reviewer()), "/plan add a file")
    assert (result.text, result.error.reason) == ("A plan.", "CHECK_FAILED")
