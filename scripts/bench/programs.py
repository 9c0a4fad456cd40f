"""Every command and wire API as a whole process, on usual input and on far larger."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import get_args

from chat import SECTION
from support.chat import call, calls, says, usage
from support.server import Reply, Server, json_reply
from support.streams import STREAMS

from toh_cli.core.messages import AssistantMessage, Origin, Text, ToolCall, ToolResult, UserMessage
from toh_cli.render.export import Format
from toh_cli.sessions import store

TOH = str(Path(sys.executable).with_name("toh"))
CLIENTS = (sys.executable, str(Path(__file__).resolve().with_name("clients.py")))
TURN = ("--model", "deepseek-official/deepseek-v4-pro", "--mode", "full")
LINE = "some ordinary words of a source file, 缓存 and all\n"
ORIGIN = Origin("deepseek-official", "chat_completions", "deepseek-v4-pro")

REPEATABLE = (
    "--version",
    "--help",
    "models --help",
    "models",
    "models --all --json",
    "models --search sonnet --all",
    "models use work/m",
    "models set work/m --max-tokens 100",
    "providers list",
    "providers show work",
    "providers test work",
    "providers edit work --name Work",
    "providers export",
    "refresh-catalog --provider work",
    "refresh-catalog --from api.json",
    "logout deepseek",
    "files list",
    "mcp list",
    "config path",
    "doctor",
    "--complete --prov",
    "--complete --model deep",
)

# A child inherits its parent's peak memory, so a small process does the measuring.
STOPWATCH = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
megabytes = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, megabytes)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Bench:
    """A scratch home and repository, and a provider for them."""

    def __init__(self, server: Server, scratch: Path, runs: int) -> None:
        self.server, self._scratch, self._runs = server, scratch, runs

    def start_afresh(self, settings: str = "") -> Path:
        root = Path(tempfile.mkdtemp(dir=self._scratch)).resolve()
        for folder in ("home", "repository"):
            (root / folder).mkdir()
        (root / "home/config.toml").write_text(settings)
        os.environ.update(HOME=str(root), TOH_HOME=str(root / "home"))
        os.chdir(root / "repository")
        subprocess.run(["git", "init", "-q"], check=True)
        return Path.cwd()

    def time(
        self,
        name: str,
        *arguments: str,
        before: Callable[[], object] = object,
        input: str = "",
        program: tuple[str, ...] = (TOH,),
    ) -> str:
        samples = []
        for _ in range(self._runs):
            before()
            command = [sys.executable, "-S", "-c", STOPWATCH, *program, *arguments]
            done = subprocess.run(
                command, input=input, capture_output=True, text=True, start_new_session=True
            )
            if done.returncode:
                sys.exit(f"{name} failed with status {done.returncode}: {done.stderr[-500:]}")
            samples.append([float(figure) for figure in done.stdout.split()])
            self.server.received.clear()
        seconds, cpu, megabytes = map(statistics.median, zip(*samples, strict=True))
        return f"| {name} | {seconds:.2f} | {cpu:.2f} | {megabytes:.0f} |"

    def time_turn(self, name: str, *replies: Reply, options: tuple[str, ...] = TURN, input: str = "") -> str:
        batched = [in_batches(reply) for reply in replies]
        return self.time(name, *options, "go", before=lambda: self.server.play(*batched), input=input)


def in_batches(reply: Reply) -> Reply:
    """Twenty events a write, so that the server is not what is measured."""
    parts = [b"".join(reply.parts[start : start + 20]) for start in range(0, len(reply.parts), 20)]
    return Reply(parts, reply.status, reply.headers)


def text_of(size: int) -> str:
    return LINE * max(size // len(LINE.encode()), 1)


def size_name(size: int) -> str:
    return f"{size // 10**6} MB" if size >= 10**6 else f"{size // 1000} KB"


def commands(bench: Bench) -> Iterator[str]:
    bench.start_afresh()
    listing = json_reply({"data": [{"id": "m"}]})
    no_files = json_reply({"data": [], "has_more": False})

    def respond(request):
        if request.method == "POST":
            return says("ok")
        return no_files if request.path.startswith("/files") else listing

    bench.server.respond = respond
    add = ("providers", "add", "work", "--base-url", bench.server.url, "--auth", "none")
    yield bench.time("`providers add`", *add, before=bench.start_afresh)
    yield bench.time("`login`", "login", "deepseek", "--key-stdin", input="sk-bench-stored")
    export = subprocess.check_output([TOH, "providers", "export"], text=True)
    catalog = {
        f"v{n}": {"name": "V", "models": {f"m{m}": {"name": "M"} for m in range(40)}} for n in range(225)
    }
    Path("api.json").write_text(json.dumps(catalog))
    for command in REPEATABLE:
        yield bench.time(f"`{command}`", *command.split())
    importing = ("providers", "import", "-", "--yes")
    yield bench.time("`providers import`", *importing, before=bench.start_afresh, input=export)
    yield bench.time("`mcp add`", "mcp", "add", "tracker", "tracker-mcp", before=bench.start_afresh)


def wires(bench: Bench) -> Iterator[str]:
    for api, stream in STREAMS.items():
        bench.start_afresh(
            f'[providers.gw]\nbase_url = "{bench.server.url}"\napi = "{api}"\nkey_env = "DEEPSEEK_API_KEY"\n'
        )
        for size in (1000, 10**6, 10**7):
            name = f"{api}, {size_name(size)} answer"
            yield bench.time_turn(name, stream(text_of(size)), options=("--model", "gw/m"))


def tools(bench: Bench) -> Iterator[str]:
    def time_call(name: str, made: dict[str, object]) -> str:
        return bench.time_turn(name, calls(made), says("ok"))

    for size in (10**5, 10**6):
        bench.start_afresh()
        content = text_of(size)
        streamed = STREAMS["responses"]("", call("write", path="new.txt", content=content))
        replies = in_batches(streamed), STREAMS["responses"]("ok")

        def reset(replies: tuple[Reply, Reply] = replies) -> None:
            Path("new.txt").unlink(missing_ok=True)
            bench.server.play(*replies)

        options = ("--model", "deepseek/deepseek-v4-pro", "--mode", "full", "go")
        yield bench.time(f"`write`, {size_name(size)} argument", *options, before=reset)
    for size in (10**6, 10**8):
        (bench.start_afresh() / "big.txt").write_text(text_of(size) + "the needle\n")
        last_line = size // len(LINE.encode())
        yield time_call(
            f"`read`, end of a {size_name(size)} file", call("read", path="big.txt", offset=last_line)
        )
        yield time_call(f"`grep`, {size_name(size)} file", call("grep", pattern="needle"))
        yield time_call(f"`bash`, {size_name(size)} of output", call("bash", command="cat big.txt"))
    for count in (10_000, 100_000):
        root = bench.start_afresh()
        for n in range(count):
            file = root / f"package{n // 100}/module{n}.py"
            file.parent.mkdir(exist_ok=True)
            file.write_text(f"value = {n}\n")
        yield time_call(f"`find`, {count:,} files", call("find", pattern="**/module77.py"))
        yield time_call(f"`grep`, {count:,} files", call("grep", pattern="value = 77$"))
        append = call("bash", command="echo x >> log")
        yield time_call(f"`bash` with a checkpoint, {count:,} files and no repository", append)
        for command in ("undo", "redo"):
            yield bench.time(f"`{command}`, {count:,} files", command, "--yes")
    for size in (10**5, 2 * 10**6):
        bench.start_afresh()
        yield bench.time_turn(f"Piped input, {size_name(size)}", says("ok"), input=text_of(size))


def save_session(root: Path, steps: int) -> str:
    session = store.new_session(root)
    session.append(UserMessage((Text("Look around."),), "turn"))
    for n in range(steps):
        reply = AssistantMessage((Text("Next."), ToolCall(f"c{n}", "bash", '{"command":"ls"}')), ORIGIN)
        session.append(reply, ToolResult(f"c{n}", "bash", text_of(10_000)))
    session.close()
    return session.id


def sessions(bench: Bench) -> Iterator[str]:
    bench.server.play(says("ok"))
    for count in (500, 5000):
        root = bench.start_afresh()
        for _ in range(count):
            save_session(root, steps=2)
        yield bench.time(f"`sessions list`, {count:,} sessions", "sessions", "list")
        yield bench.time(f"`sessions search`, {count:,} sessions", "sessions", "search", "absent")
        yield bench.time(f"`-c`, {count:,} sessions", *TURN, "-c", "go")
    for size in (5 * 10**6, 10**8):
        # So large a window that the whole history is sent, as it is the worst case.
        root = bench.start_afresh(
            '[providers.deepseek-official.models."deepseek-v4-pro"]\ncontext_window = 99000000'
        )
        id = save_session(root, steps=size // 10_000)
        for command in ("show", *(f"export -f {format}" for format in get_args(Format))):
            yield bench.time(f"`sessions {command}`, {size_name(size)}", "sessions", *command.split(), id)
        yield bench.time(f"`-c`, {size_name(size)} session", *TURN, "-c", "go")


def front_ends(bench: Bench) -> Iterator[str]:
    """The same work on a terminal, in an editor and from Python."""

    def time(kinds: str, name: str, prompts: list[str], *replies: Reply, session: str = "") -> Iterator[str]:
        play = partial(bench.server.play, *map(in_batches, replies), says("ok"))
        for kind in kinds.split():
            arguments = filter(None, (kind, session, "--", *prompts))
            yield bench.time(f"{kind.capitalize()}: {name}", *arguments, before=play, program=CLIENTS)

    every, asking = "terminal editor python", "editor python"
    yield from time("editor", "`initialize`", [])
    yield from time(every, "a plain turn", ["go"])
    answer = "".join(SECTION.format(n=n) for n in range(1000))[:400_000]
    yield from time(every, "a 400 KB answer", ["go"], says(answer))
    steps = [calls(call("bash", f"c{n}", command=f"seq {n}000 {n}999")) for n in range(100)]
    yield from time(every, "100 tool calls", ["go"], *steps)
    yield from time(
        asking, "a plan, approved", ["/plan go"], calls(call("exit_plan_mode", plan=answer[:20_000]))
    )
    question = {"question": "Which?", "options": [{"label": "A"}, {"label": "B"}]}
    yield from time(asking, "a question", ["go"], calls(call("ask_user_question", questions=[question])))
    yield from time(asking, "a turn and `/btw`", ["go", "/btw why?"])
    job = call("bash", command="seq 1000000; sleep 60", background=True)
    yield from time(asking, "a job and `/jobs`", ["go", "/jobs"], calls(job))
    for size in (10**6, 10**8):
        session = save_session(Path.cwd(), steps=size // 10_000)
        yield from time(asking, f"loading a {size_name(size)} session", [], session=session)


def setups(bench: Bench) -> Iterator[str]:
    yield bench.time_turn("A turn with no set-up", says("ok"))
    text = f"---\ndescription: {'Use it when — ' * 20}\nmodel: sonnet\n---\n{text_of(10_000)}"
    for n in range(100):
        for name in (f"skills/s{n}/SKILL.md", f"commands/c{n}.md", f"agents/a{n}.md"):
            (file := Path.home() / ".claude" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    yield bench.time_turn("With 300 skills, commands and subagents", says("ok"))


def limits(bench: Bench) -> Iterator[str]:
    """What a turn checks many times, where there is far more of it than usual."""
    steps = [*(calls(call("bash", f"c{n}", command=f"seq {n}000 {n}999")) for n in range(10)), says("ok")]
    for count in (0, 20, 500):
        root = bench.start_afresh(f"deny = {json.dumps([f'read:**/*.x{n}' for n in range(count)])}")
        for n in range(5000):
            (file := root / f"package{n // 100}/module{n}.py").parent.mkdir(exist_ok=True)
            file.touch()
        find = calls(call("find", pattern="*.py"))
        yield bench.time_turn(f"`find` and 10 commands in 5,000 files, {count} deny rules", find, *steps)
    for count in (50, 5000):
        secrets = (f"SERVICE_{n}_TOKEN={os.urandom(16).hex()}\n" for n in range(count))
        (bench.start_afresh() / ".env").write_text("".join(secrets))
        yield bench.time_turn(f"10 commands, {count:,} secrets to mask", *steps)
    hooks = (f'[[hooks.PreToolUse]]\ncommand = "true {n}"\n' for n in range(25))
    bench.start_afresh("".join(hooks))
    yield bench.time_turn("10 commands, 25 hooks on each", *steps)
    file = bench.start_afresh() / "big.txt"
    edits = [{"old_text": f"line {n} ", "new_text": f"row {n} "} for n in range(0, 20_000, 10)]
    replies = in_batches(calls(call("edit", path=file.name, edits=edits))), says("ok")

    def reset() -> None:
        file.write_text("".join(f"line {n} of a long file\r\n" for n in range(20_000)))
        bench.server.play(*replies)

    yield bench.time("2,000 edits in one call, 500 KB with CRLF", *TURN, "go", before=reset)


def long_turn(bench: Bench) -> Iterator[str]:
    def script(steps: int) -> None:
        numbers = itertools.count()

        def respond(request):
            bench.server.received.clear()
            used = usage(len(request.body) // 4, 0)
            if request.headers["x-theopen-harness-compact"] or (n := next(numbers)) >= steps:
                return says("That is all.", used=used)
            return calls(call("bash", f"c{n}", command=f"seq {n}000 {n}999"), used=used)

        bench.server.respond = respond

    for steps in (200, 2000):
        bench.start_afresh('[providers.deepseek-official.models."deepseek-v4-pro"]\ncontext_window = 32000')
        name = f"{steps:,} steps in a 32,000-token window"
        yield bench.time(name, *TURN, "go", before=partial(script, steps))


PROGRAMS = {
    group.__name__: group
    for group in (commands, wires, tools, sessions, front_ends, setups, limits, long_turn)
}
