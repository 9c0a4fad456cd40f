import re
from pathlib import Path

import pytest
from support.tools import TOOL_KEY, needs_sandbox

from toh_cli.core.secrets import Redactor
from toh_cli.tools import output
from toh_cli.tools.function import FunctionTool
from toh_cli.tools.output import Capture
from toh_cli.tools.registry import ToolRegistry

NUMBERS = "".join(f"{n}\n" for n in range(1, 40_001))


def saved_path(result):
    return Path(re.search(r" in (/\S+) to search", result.output)[1])


@pytest.mark.parametrize("mode", ["read-only", "ask", pytest.param("auto", marks=needs_sandbox), "full"])
async def test_the_middle_of_long_output_can_be_read_in_every_mode(open_tools, workspace, mode):
    (workspace / "log").write_text(text := f"{NUMBERS}FAIL\n{NUMBERS}")
    tools = open_tools(mode)
    result = await tools("bash", command="cat log")
    assert len(result.output) < 12_100
    assert (result.output[:4], result.output[-5:], "FAIL" in result.output) == ("1\n2\n", "40000", False)
    assert (path := saved_path(result)).read_text() == text
    assert (await tools("grep", pattern="FAIL", path=str(path))).output == f"{path}:40001:FAIL"
    assert (await tools("read", path=str(path), offset=40001, limit=1)).output.startswith("40001|FAIL")
    assert (await tools("bash", command=f"grep FAIL {path}")).output == "FAIL"
    await tools.workspace.aclose()
    assert not path.parent.exists()
    assert "no longer kept" in (await open_tools(mode)("read", path=str(path))).output


@needs_sandbox
async def test_a_sandboxed_command_cannot_put_a_link_in_the_place_of_the_next_file(open_tools):
    tools = open_tools("auto")
    folder = saved_path(await tools("bash", command="seq 40000")).parent
    assert (await tools("bash", command=f"ln -s ~/victim {folder}/2.log")).status == "error"


async def test_the_file_holds_no_secret_even_one_that_only_its_middle_reveals(tools, workspace):
    secret, elsewhere = "Qx7Lm2Vt9Rz4Kp8Wn3", workspace.parent / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / ".env").write_text(f"API_TOKEN={secret}\n")
    (workspace / "log").write_text(f"{NUMBERS}{secret} {TOOL_KEY}\n{elsewhere}/.env:1\n{NUMBERS}")
    path = saved_path(await tools("bash", command="cat log"))
    assert path.read_text() == f"{NUMBERS}[redacted] [redacted]\n{elsewhere}/.env:1\n{NUMBERS}"


async def test_a_large_file_waits_until_it_is_named_and_the_oldest_makes_room(tools, monkeypatch):
    monkeypatch.setattr(output, "_WRITTEN_AT_ONCE_BYTES", 1000)
    monkeypatch.setattr(output, "_MAX_TOTAL_BYTES", len(NUMBERS) * 1.5)
    first = saved_path(await tools("bash", command="seq 40000"))
    assert not first.exists()
    await tools("read", path=str(first.with_name("7.log")))
    assert not first.exists()
    assert (await tools("bash", command=f"grep -c . {first}")).output == "40000"
    await tools("bash", command="seq 40000")
    assert not first.exists()


async def test_a_jobs_output_and_another_tools_result_are_saved_too(tools, workspace):
    def report() -> str:
        return "x" * 200_000 + TOOL_KEY

    await tools("bash", command="until [ -e go ]; do sleep 0.01; done; seq 40000", background=True)
    (workspace / "go").touch()
    ended = await tools("job", id=1, wait=20)
    assert saved_path(ended).read_text().endswith(NUMBERS[-100_000:])
    tools.registry = ToolRegistry([FunctionTool(report)])
    assert saved_path(await tools("report")).read_text() == "x" * 200_000 + "[redacted]"


@pytest.mark.parametrize("size", [9_000, 15_000, 30_000, 39_999, 40_000, 40_001, 200_000])
def test_output_is_stored_whole_up_to_the_limit_and_beyond_it_with_its_end(size):
    capture, data = Capture(10_000, max_bytes=30_000), NUMBERS.encode()[:size]
    for start in range(0, size, 7000):
        capture.add(data[start : start + 7000])
    stored = b"".join(capture.pieces())
    if size <= 40_000:
        assert stored == data
    else:
        start, end = re.split(rb"\n\[.* were not kept\]\n", stored)
        assert (data.startswith(start), data.endswith(end), len(start) > 29_000) == (True, True, True)
        assert "Its first 30,000 bytes are in" in capture.text(5000, Redactor(), lambda _: Path("/a"))


async def test_only_the_large_files_that_a_call_names_are_written(tools, monkeypatch):
    monkeypatch.setattr(output, "_WRITTEN_AT_ONCE_BYTES", 1000)
    first, second = [saved_path(await tools("bash", command="seq 40000")) for _ in range(2)]
    await tools("bash", command=f"cd {first.parent} && wc -l 1.log 12.log")
    assert (first.exists(), second.exists()) == (True, False)
    assert (await tools("bash", command=f"cat {first} {first.parent}/*.log | wc -l")).output == "120000"
