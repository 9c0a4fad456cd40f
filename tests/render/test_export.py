import base64
import hashlib
import io
import json
import re
from html.parser import HTMLParser

import PIL.Image
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support.chat import says
from support.program import DEEPSEEK, KEY

from toh_cli.core.messages import (
    AssistantMessage,
    FileChange,
    Note,
    Opaque,
    Origin,
    Reasoning,
    Search,
    Source,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from toh_cli.core.secrets import Redactor
from toh_cli.images.store import store_image, stored_path
from toh_cli.render.export import export_session
from toh_cli.sessions.session import Summary, UsageRecord
from toh_cli.sessions.store import new_session, rename_session

ORIGIN = Origin("deepseek", "responses", "deepseek-flash")
HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "</title></pre></details></style><iframe src=//example.invalid>",
    "[click](javascript:alert(1)) <javascript:alert(1)> [x](JaVa&#83;cript:alert(1))",
    "![pixel](https://example.invalid/pixel.png)",
    "![pixel][a]\n\n[a]: https://example.invalid/pixel.png",
    "```\n````\n~~~\n<script>alert(1)</script>",
    "```python\nnever closed",
    '```"><script>\nx\n```',
    "<!-- never closed",
    "\t<b>indented</b>",
    "| `a|<b>` |\n|-|-|\n",
    ">" * 30 + " <script>alert(1)</script>",
    "\x1b]52;c;aGk=\x07\x1b[2J\u202e<\x00script>",
]


def exported(session, format):
    return b"".join(export_session(session, format, Redactor())).decode()


def session_of(workspace, *entries):
    session = new_session(workspace, stored=False)
    session.append(*entries)
    return session


def everywhere(workspace, text):
    """A conversation with `text` in each place that outside text can reach."""
    parts = (
        Reasoning(text),
        Search((text,), (Source(text, text), Source("javascript:alert(1)"))),
        Text(text),
        ToolCall("a", "bash", json.dumps({"command": text})),
        ToolCall("b", text, text),
    )
    return session_of(
        workspace,
        UserMessage((Text(text), Note(text, label=text))),
        AssistantMessage(parts, Origin(text, "responses", text)),
        ToolResult("a", "bash", text),
        ToolResult("b", text, "", change=FileChange(text, 1, 0, f"+{text}")),
        UserMessage((Text("the end"),)),
    )


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def assert_inert(self):
        for tag, attributes in self.elements:
            assert tag not in ("script", "iframe", "img", "link", "form")
            assert not [name for name in attributes if name.startswith("on") or name == "src"]
            assert not attributes.get("href", "").lower().startswith("javascript:")


def assert_markdown_is_inert(markdown):
    careless = MarkdownIt("commonmark", {"html": True, "maxNesting": 100}).enable("table")
    careless.validateLink = lambda url: True
    html = careless.render(markdown)
    Page(html).assert_inert()
    assert "<b>" not in html
    assert html.endswith("<h2>You</h2>\n<p>the end</p>\n")


@pytest.mark.parametrize("text", HOSTILE)
def test_text_stays_text_in_every_place_and_format(workspace, text):
    session = everywhere(workspace, text)
    html, markdown = (
        exported(session, "html"),
        exported(session, "markdown"),
    )
    Page(html).assert_inert()
    assert_markdown_is_inert(markdown)
    assert not re.search("[\x00\x07\x1b\u202e]", html + markdown)
    assert json.loads(exported(session, "json"))["messages"][0]["content"][0]["text"] == text


PIECES = [
    "`",
    "```",
    "~~~",
    "\n",
    "\n\n",
    "\t",
    "    ",
    "> ",
    "- ",
    "<b>",
    "![a](x)",
    "\\",
    "|",
    "*",
    "[a]: x",
]


@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_no_markdown_reaches_out_of_its_message(workspace, text):
    assert_markdown_is_inert(exported(everywhere(workspace, text), "markdown"))


def test_the_page_allows_only_its_own_style_and_embedded_images(workspace):
    html = exported(everywhere(workspace, "| a |\n|--:|\n| 1 |"), "html")
    style = re.search("<style>(.*)</style>", html, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    assert f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'" in html
    assert "url(" not in style
    assert ("td", {"class": "right"}) in Page(html).elements


def test_answers_are_rendered_and_details_are_folded(workspace):
    answer = "It is **fixed**: see [the docs](https://example.com/a).\n\n```python\nreturn a < b\n```"
    edit, run = ToolCall("a", "edit", '{"path": "calc.py"}'), ToolCall("b", "bash", '{"command": "pytest"}')
    session = session_of(
        workspace,
        UserMessage((Note("for the model alone"), Text("fix my_add"))),
        AssistantMessage((Reasoning("a sign is wrong"), edit, run), ORIGIN),
        ToolResult(
            "a", "edit", "done", change=FileChange("calc.py", 1, 1, "@@ -1,1 +1,1 @@\n-a - b\n+a + b\n")
        ),
        ToolResult("b", "bash", "1 failed", "error", exit_code=1),
        Summary((UserMessage((Note("a summary"),)),), 0),
        AssistantMessage((Text(answer),), ORIGIN),
    )
    html, markdown = (
        exported(session, "html"),
        exported(session, "markdown"),
    )
    page = Page(html)
    assert ["open" in attributes for tag, attributes in page.elements if tag == "details"] == [
        False,
        True,
        False,
        False,
    ]
    assert "<strong>fixed</strong>" in html
    assert '<a href="https://example.com/a">' in html
    assert '<span class="added">+a + b' in html
    for document in (page.text, markdown):
        for text in ("fix my_add", "a sign is wrong", "-a - b", "exit 1", "1 failed", "return a < b"):
            assert text in document
        assert "for the model alone" not in document
    assert answer in markdown


async def test_images_are_embedded_and_a_lost_one_is_named(workspace):
    PIL.Image.new("RGB", (8, 6), "red").save(png := io.BytesIO(), "PNG")
    image = await store_image(png.getvalue(), "shot.png")
    session = session_of(workspace, UserMessage((image,)))
    url = json.loads(exported(session, "json"))["images"][image.id]
    assert base64.b64decode(url.partition(",")[2]) == stored_path(image.id).read_bytes()
    assert f'<img src="{url}"' in exported(session, "html")
    stored_path(image.id).unlink()
    assert "shot.png (8×6) is no longer stored" in exported(session, "html")


def test_json_is_versioned_and_leaves_out_the_providers_own_data(workspace):
    reply = AssistantMessage((Opaque({"blob": "sealed"}), Text("hi", {"signature": "sealed"})), ORIGIN)
    document = json.loads(exported(session_of(workspace, reply), "json"))
    assert document["version"] == 1
    assert document["messages"][0]["content"] == [{"type": "text", "text": "hi"}]


def test_a_renamed_session_is_exported_under_its_new_title(workspace):
    session = new_session(workspace)
    session.append(UserMessage((Text("hello"),)))
    rename_session(session, "Greetings")
    assert exported(session, "markdown").startswith("# Greetings\n")
    session.close()


def test_the_command_prints_or_writes_the_format_asked_for(cli, server, workspace, monkeypatch):
    later_key = "sk-later-0123456789"
    server.play(says(f"hello {KEY} {later_key}"))
    id = cli(*DEEPSEEK, "greet me", "--json").json["session_id"]
    monkeypatch.setenv("OPENAI_API_KEY", later_key)
    assert "hello [redacted] [redacted]" in cli("sessions", "export", id[:6]).out
    assert cli("sessions", "export", id, "--json").json["title"] == "greet me"
    assert cli("sessions", "export", id, "--output", "out.html").out == ""
    assert (workspace / "out.html").read_text().startswith("<!doctype html>")
    cli("sessions", "export", "nothing", "--output", "out.html", status=2)
    assert "greet me" in (workspace / "out.html").read_text()


def test_a_trajectory_pairs_calls_with_results_and_counts_cached_tokens_in_the_prompt(workspace):
    made = (Reasoning("Hm."), ToolCall("c1", "bash", '{"command": "ls"}'), ToolCall("c2", "read", "{cut"))
    session = session_of(
        workspace,
        UserMessage((Text("Go."), Note("A note."))),
        AssistantMessage(made, ORIGIN, usage=Usage(input=20, cache_read=80, output=5), cost=0.5),
        ToolResult("c1", "bash", "a.py"),
        UsageRecord(Usage(input=7), 0.25),
    )
    trajectory = json.loads(exported(session, "atif"))
    _, prompt, reply = trajectory["steps"]
    assert prompt == {"step_id": 2, "source": "user", "message": "Go.\n\nA note."}
    assert [each["arguments"] for each in reply["tool_calls"]] == [{"command": "ls"}, {}]
    assert [(each["source_call_id"], each["content"]) for each in reply["observation"]["results"]] == [
        ("c1", "a.py")
    ]
    assert (reply["metrics"]["prompt_tokens"], reply["metrics"]["cached_tokens"]) == (100, 80)
    totals = trajectory["final_metrics"]
    assert (totals["total_prompt_tokens"], totals["total_cost_usd"]) == (107, 0.75)


def test_an_export_has_each_summary_where_it_was_written(workspace):
    summary = Summary((UserMessage((Note("for the model"),)),), 0, "The gist <b>")
    session = session_of(workspace, UserMessage((Text("early"),)), summary, UserMessage((Text("late"),)))
    for format in ("markdown", "html"):
        assert re.search("(?s)early.*Compacted to this summary.*The gist.*late", exported(session, format))
    assert "<b>" not in exported(session, "html")
    assert json.loads(exported(session, "atif"))["steps"][2]["message"].endswith("The gist <b>")
    assert json.loads(exported(session, "json"))["summaries"] == [{"after": 1, "text": "The gist <b>"}]


def test_an_entity_brings_no_reordering_mark_into_the_page(cli, server):
    server.play(says("left&#x202e;right"))
    session = cli(*DEEPSEEK, "--json", "go").json["session_id"]
    assert "leftright" in cli("sessions", "export", session, "-f", "html").out
