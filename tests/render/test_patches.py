from support.scenes import assistant, call, lines
from support.tools import Tools, make_files

from toh_cli.core.events import ApprovalResponse
from toh_cli.core.messages import ToolResult
from toh_cli.render.approval import ApprovalBlock, choices_for
from toh_cli.render.feed import blocks_of

BODY = "*** Update File: a\n-x\n+1\n*** Add File: .env\n+A=1\n*** Delete File: b\n"
PATCH = f"*** Begin Patch\n{BODY}*** End Patch"


async def patched(workspace, answer):
    make_files(workspace, {"a": "x\n", "b": "y\n"})
    tools = Tools(workspace, "ask", answer=answer)
    try:
        return await tools("apply_patch", input=PATCH), tools.asked
    finally:
        await tools.workspace.aclose()


def words(blocks):
    return [" ".join(line.split()) for line in lines(blocks)]


async def test_one_answer_approves_the_ordinary_files_of_a_patch_and_each_is_shown(workspace):
    result, (both, secret) = await patched(workspace, lambda request: choices_for(request)[0].response)
    question = words([ApprovalBlock(both)])
    assert question == ["? Edit 2 files? +1 -2", "a", "1 - x", "1 + 1", "b", "1 - y"]
    assert (secret.why, secret.more_changes) == ("a secret file", ())
    shown = words(blocks_of([assistant(call("apply_patch", input=PATCH)), result]))
    assert shown[0].startswith("✓ apply_patch a, .env, b · +2 -2")
    assert shown[1:] == [*question[1:4], ".env", "1 + A=1", *question[4:]]


async def test_a_program_that_judges_one_path_at_a_time_is_asked_about_each(workspace):
    result, asked = await patched(
        workspace, lambda request: ApprovalResponse(not request.subject.endswith("/b"))
    )
    assert (result.status, len(asked), (workspace / "a").read_text()) == ("denied", 3, "x\n")


def test_a_stored_call_in_another_spelling_is_shown_as_it_ran():
    reply = assistant(call("Read", file_path="a"), call("shell", "c2", cmd="ls"))
    results = [ToolResult("c1", "read", ""), ToolResult("c2", "shell", "")]
    assert words(blocks_of([reply, *results])) == ["✓ read a", "✓ shell cmd=ls"]
