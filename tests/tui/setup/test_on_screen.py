"""The set-up screens under Textual's pilot."""

import asyncio
import subprocess
import sys

from support.chat import says
from support.chat_screen import chat_screen
from support.providers import files_holding, serve_models
from support.server import json_reply
from support.setup_screens import KEY, gateway
from support.waiting import until

from toh_cli.providers.catalog import utc_date

HOSTILE = "x[b[/tmp]"


async def test_a_new_user_gets_to_an_answer_and_the_key_shows_nowhere(server, home):
    serve_models(server, "plain-chat", path="/models", key=KEY)
    async with chat_screen(provider=None, model=None) as screen:
        await screen.shows("❯ DeepSeek")
        screen.app.draft = "half a thought"
        await screen.type("\r")
        await screen.shows("API key for DeepSeek")
        await screen.paste(f"{KEY}\n")
        await screen.shows("•" * len(KEY))
        await screen.type("\r")
        await screen.shows("Choose a model")
        await screen.type("plain\r")
        await screen.shows("› half a thought")
        await screen.press("ctrl+underscore")  # Undo must not bring the key into the draft.
        assert KEY not in screen.app.draft
        screen.app.draft = "hello"
        await screen.type("\r")
        await until(lambda: server.posts)
        await screen.idle()
        assert KEY not in screen.text()
    assert server.posts[0].json["model"] == "plain-chat"
    assert files_holding(home, KEY) == ["credentials.json"]


async def test_every_screen_fits_a_small_window_and_shows_outside_text_literally(server, configure):
    row = f'name = "{HOSTILE}"\nheaders = {{X-Team = "{HOSTILE}"}}\nmodels = {{"{HOSTILE}" = {{}}}}'
    configure(gateway(server, extra=row, default=HOSTILE))
    steps = [
        ("/providers\r", f"❯ {HOSTILE}"),
        ("\r", f"{HOSTILE} (work)"),
        ("Headers\r", f"❯ X-Team          {HOSTILE}"),
        (None, "Wire API"),
        ("Models\r", f"❯ {HOSTILE} ✓"),
        ("\r", f"work/{HOSTILE}"),
        ("Thinking levels\r", f"Thinking levels of {HOSTILE}"),
    ]
    async with chat_screen((60, 20), provider=None, model=None) as screen:
        await screen.idle()
        for keys, expected in steps:
            await (screen.type(keys) if keys else screen.press("escape"))
            await screen.shows(expected)
            await screen.pilot.pause(0)
            assert screen.app.dock.outer_size.height <= 20


async def test_no_command_is_imported_until_it_is_asked_for():
    probe = "import sys, toh_cli.tui.opening; print(*(m for m in sys.modules if 'tui.commands.' in m))"
    run = await asyncio.to_thread(
        subprocess.run, [sys.executable, "-c", probe], capture_output=True, text=True
    )
    assert run.stdout.split() == []


async def test_an_old_catalog_marks_the_cost_until_one_key_refreshes_it(server, configure, stale_catalog):
    row = gateway(server, "anthropic", 'api = "chat_completions"', default="")
    configure(f"{row}[chat]\ntitles = false")
    current = {"acme": {"models": {"m": {"last_updated": utc_date()}}}}
    server.respond = lambda request: says("Hello.") if request.method == "POST" else json_reply(current)
    async with chat_screen(size=(120, 24), provider="anthropic", model="claude-opus-5-5") as screen:
        await screen.shows("so costs are estimates. F5 fetches")
        await screen.type("hi\r")
        await screen.shows("out · ~$")
        await screen.idle()
        assert ([request.method for request in server.received], screen.text().count("~$")) == (["POST"], 2)
        await screen.type("\x1b[15~")
        await screen.shows("models.dev lists")
        await screen.idle()
        assert screen.text().count("~$") == 1
