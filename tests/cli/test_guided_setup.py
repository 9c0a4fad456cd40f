import os
import pty
import subprocess
import termios

from support.program import COMMAND, KEY
from support.providers import route, sent_key, serve_models
from support.waiting import wait_for

from toh_cli.cli import guided_setup
from toh_cli.config.settings import load_settings
from toh_cli.manage import endpoints


def test_on_a_terminal_it_asks_for_each_missing_thing_and_hides_the_key(server):
    serve_models(server, "small", "large", key=KEY)
    answers = [
        ("Provider: ", "opnai"),
        ("Did you mean openai?", server.url),
        ("A name for it", "my work"),
        ("Choose a name such as", "work"),
        ("API key for work (", KEY),
        ("The default model, by", "2"),
        ("Test it", ""),
        ("work works", ""),
    ]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*COMMAND, "providers", "add"], start_new_session=True, **streams) as process:
        os.close(theirs)
        screen = b""
        try:
            for question, answer in answers:
                while question.encode() not in screen:
                    screen += os.read(ours, 4096)
                if answer == KEY:  # What is typed before the echo goes off is thrown away.
                    wait_for(lambda: not termios.tcgetattr(ours)[3] & termios.ECHO)
                os.write(ours, f"{answer}\n".encode())
            assert process.wait() == 0
        finally:
            process.kill()
            os.close(ours)
    assert KEY.encode() not in screen
    assert (load_settings().model, sent_key("work/large"), server.posts[0].json["model"]) == (
        "work/large",
        KEY,
        "large",
    )


def test_a_local_server_that_is_found_needs_no_typing(cli, server, monkeypatch):
    serve_models(server, {"id": "m", "owned_by": "vllm"})
    monkeypatch.setattr(endpoints, "LOCAL_URLS", [f"{server.url}/v1"])
    monkeypatch.setattr(guided_setup, "can_ask", lambda: True)
    cli("providers", "add", input="local\n\n\nn\n")
    found = route(load_settings().model)
    assert (found.provider, found.model.id, found.auth, found.base_url) == (
        "vllm",
        "m",
        "none",
        f"{server.url}/v1",
    )


def test_a_refused_key_is_asked_for_again(cli, server, monkeypatch):
    serve_models(server, "m", key=KEY)
    keys = iter(["a-wrong-key", KEY])
    monkeypatch.setattr(guided_setup, "can_ask", lambda: True)
    monkeypatch.setattr(guided_setup, "ask", lambda _, default, secret: next(keys) if secret else default)
    result = cli("providers", "add", "work", "--base-url", server.url, input="n\n")
    assert "Nothing was saved. Check the key" in result.err
    assert sent_key("work/m") == KEY
