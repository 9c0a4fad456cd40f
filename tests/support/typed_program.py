"""A program that embeds toh. It is never run: `scripts/lint` checks that mypy accepts it."""

from typing import assert_type

from toh_cli import Agent, AssistantMessage, Hooks, Route, Text, TurnContext, TurnResult, UserMessage
from toh_cli import Missing as Missing  # type: ignore[attr-defined]


class Brief(Hooks):
    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> UserMessage:
        return UserMessage((*prompt.content, Text("Be brief.")))

    async def after_reply(self, turn: TurnContext, reply: AssistantMessage, route: Route) -> None:
        assert_type(reply.text, str)


async def main() -> None:
    async with Agent(hooks=[Brief()], approve=lambda request: request.tool == "bash") as agent:
        async for event in agent.stream("Go."):
            if event.type == "text":
                assert_type(event.delta, str)
            elif event.type == "tool_call":
                assert_type(event.name, str)
            elif event.type == "check":
                assert_type(event.ok, bool)
            elif event.type == "result":
                assert_type(event, TurnResult)
