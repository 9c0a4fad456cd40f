"""`/tree` on the chat's screen."""

import re

from support.chat import says
from support.chat_screen import chat_screen
from support.chat_view import plain_chat, say

from toh_cli.sessions import store


async def test_the_tree_draws_its_branches_with_each_answer(server):
    server.play(*map(says, ("# **A**.", "`B`.", "C.", "D.", "E.")))
    async with plain_chat() as chat:
        for prompt in ("one", "two", "three"):
            await say(chat, prompt)
        await chat.agent.rewind([*chat.agent.session.tree().turns][2])
        for prompt in ("two", "four"):
            await say(chat, prompt)
        session = chat.agent.session
    async with chat_screen(session=store.open_session(session.id, session.folder)) as screen:
        await screen.type("/tree\r")
        await screen.shows("other branch")
        assert re.search(
            r"  one +A.\n  ├ two +B.*\n  │ three +C.*\n  └ two +D.\n❯   four ✓ +E", screen.text()
        )
