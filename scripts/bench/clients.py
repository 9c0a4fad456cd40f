"""Programs that use toh as a terminal, an editor and Python do: `clients.py KIND [SESSION] -- PROMPT...`.

Each is timed as a whole, so it imports only what it needs. Whatever toh asks gets the first answer on offer.
"""

import json
import os
import sys

TOH = os.path.join(os.path.dirname(sys.executable), "toh")
MODEL = "deepseek-official/deepseek-v4-pro"


def terminal(session: str | None, prompts: list[str]) -> None:
    import pty

    os.environ.update(TERM="xterm-256color", COLUMNS="100", LINES="30")
    sys.exit(os.waitstatus_to_exitcode(pty.spawn([TOH, "--model", MODEL, "--mode", "full", *prompts])))


def editor(session: str | None, prompts: list[str]) -> None:
    from subprocess import PIPE, Popen

    def send(**message: object) -> None:
        toh.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        toh.stdin.flush()

    def request(method: str, **params: object) -> dict:
        send(id=method, method=method, params=params)
        for line in toh.stdout:
            message = json.loads(line)
            if message.get("id") == method:
                return message["result"]
            if message["method"] == "session/request_permission":
                first = message["params"]["options"][0]["optionId"]
                send(id=message["id"], result={"outcome": {"outcome": "selected", "optionId": first}})
        sys.exit("toh has ended.")

    with Popen([TOH, "acp", "--model", MODEL, "--mode", "full"], stdin=PIPE, stdout=PIPE) as toh:
        request("initialize", protocolVersion=1)
        if session:
            request("session/load", sessionId=session, cwd=os.getcwd(), mcpServers=[])
        elif prompts:
            session = request("session/new", cwd=os.getcwd(), mcpServers=[])["sessionId"]
        for prompt in prompts:
            request("session/prompt", sessionId=session, prompt=[{"type": "text", "text": prompt}])


def python(session: str | None, prompts: list[str]) -> None:
    import asyncio

    from toh_cli import Agent, PlanResponse

    async def run() -> None:
        answers = {"answer": lambda _: ["A"], "review_plan": lambda _: PlanResponse("ask")}
        async with Agent(model=MODEL, mode="full", resume=session, **answers) as agent:
            for prompt in prompts:
                if prompt == "/jobs":
                    assert [await agent.job_output(job.id) for job in agent.jobs()]
                else:
                    assert (await agent.run(prompt)).ok

    asyncio.run(run())


if __name__ == "__main__":
    divider = sys.argv.index("--")
    kind, *session = sys.argv[1:divider]
    client = {"terminal": terminal, "editor": editor, "python": python}[kind]
    client(session[0] if session else None, sys.argv[divider + 1 :])
