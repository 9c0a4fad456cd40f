import random
import re

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len
from support.scenes import HOSTILE, lines

from toh_cli.core.text import printable
from toh_cli.render.markdown import MarkdownStream, parse_markdown
from toh_cli.render.markdown.blocks import Code, Paragraph, Rule, Table
from toh_cli.render.rows import GOOD, KEYWORD, text_of

FRAGMENTS = [
    *(
        "word ",
        "缓存缓存",
        "👩‍💻",
        "e\u0301",
        "**",
        "*",
        "`",
        "~~",
        "[a](http://b.c)",
        "&#27;",
        "<br>",
        "\\",
        "\t",
    ),
    *("\n", "\n", "\n\n", "\r\n", "\n- ", "\n  - ", "\n1. ", "\n> ", "\n    ", "\n# ", "\n---\n", "\n- [x] "),
    *("\n```python\n", "\n```\n", "\n   ```\n", '"""', "| a | b |\n|---|:-:|\n", "| 1 | 2 |\n", "|", HOSTILE),
]


def jumble(rng):
    text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 60)))
    return text + "".join(rng.choice(FRAGMENTS) * 450 for _ in range(rng.random() < 0.04)) + text


def drawn(text, width=60):
    return lines(parse_markdown(text), width)


def style_of(word, text):
    rows = [row for block in parse_markdown(text) for row in block.rows(80)]
    return [span.style for row in rows for span in row.body if word in span.text][-1]


@pytest.mark.parametrize("seed", range(4))
def test_streamed_text_gives_the_blocks_of_the_whole_text(seed):
    rng = random.Random(seed)
    for _ in range(50):
        text = jumble(rng)
        stream, blocks, start = MarkdownStream(), [], 0
        while start < len(text):
            end = start + rng.choice((1, 4, 30, 300))
            blocks += stream.feed(text[start:end])
            stream.tail()
            start = end
        assert blocks + stream.finish() == parse_markdown(text), text


@pytest.mark.parametrize("width", [20, 61])
def test_any_text_is_drawn_printable_and_within_the_width(width):
    rng = random.Random(width)
    for _ in range(100):
        text = jumble(rng)
        for line in drawn(text, width):
            assert cell_len(line) <= width, text
            assert line == printable(line), text
            assert not set(line) & set("\n\t"), text


def test_blocks_and_their_nesting_agree_with_markdown_it():
    def document(rng, depth):
        def nested(first, rest):
            top, *others = document(rng, depth + 1).split("\n")
            return "\n".join([first + top, *(rest + line for line in others)])

        makers = [
            lambda: "some\ntext",
            lambda: "## title",
            lambda: "title\n=====",
            lambda: "___",
            lambda: "```py\n- a\n\n  # b\n```",
            lambda: "~~~~\n```\n~~~\n~~~~",
            lambda: "| a | b |\n|--|--|\n| 1 | 2 |\n",
        ]
        if depth < 3:
            makers += [
                lambda: nested("- ", "  "),
                lambda: nested("1. ", "   "),
                lambda: nested("> ", "> "),
            ] * 2
        return rng.choice(["\n", "\n\n"]).join(rng.choice(makers)() for _ in range(rng.randint(1, 3)))

    def theirs(text):
        indent, tokens = 0, reference.parse(text)
        for index, token in enumerate(tokens):
            if token.tag in ("li", "blockquote"):
                indent += token.nesting * (3 if token.markup == "." else 2)
            elif token.type in ("paragraph_open", "heading_open"):
                yield Paragraph, indent, tokens[index + 1].content
            elif token.type == "fence":
                yield Code, indent, token.content.removesuffix("\n")
            elif token.type in ("hr", "table_open"):
                yield Rule if token.type == "hr" else Table, indent, ""

    reference = MarkdownIt("commonmark").enable("table")
    rng = random.Random(1)
    for _ in range(200):
        text = document(rng, 0)
        ours = [
            (type(block), len(block.margin.rest), "" if isinstance(block, Table) else block.content)
            for block in parse_markdown(text)
        ]
        assert ours == list(theirs(text)), text


@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        ("", "w{} "),
        ("", "w{}缓"),
        ("", "w{}\n"),
        ("", "- w{}\n"),
        ("- top\n", "  - w{}\n"),
        ("", "> w{}\n"),
        ("|a|b|\n|-|-|\n", "|w{}|x|\n"),
        ("|a|b|\n|-|-|\n|", "w{} "),
        ("```py\n", "w{}\n"),
        ('```py\n"""\n', "w{}\n"),
        ("```\n", "w{},"),
        ("1. step\n   > ```\n", "   > w{}\n"),
    ],
)
def test_one_huge_block_keeps_a_short_tail_and_loses_nothing(opening, unit):
    text = opening + "".join(unit.format(number) for number in range(4000))
    stream, blocks = MarkdownStream(), []
    for start in range(0, len(text), 500):
        blocks += stream.feed(text[start : start + 500])
        assert sum(len(block.content) for block in stream.tail()) < 6500
    joined = "".join(block.content for block in blocks + stream.finish())
    assert re.findall(r"w(\d+)", joined) == [str(number) for number in range(4000)]


def test_lists_quotes_and_code_nest():
    text = "# Plan\n\n1. First, a long step that wraps\n   - [x] done\n   - next\n"
    text += "2. Run:\n   ```sh\n   make\n   ```\n"
    assert drawn(text + "> a\n>\n> b\n\n---", 24) == [
        "Plan",
        "",
        "1. First, a long step",
        "   that wraps",
        "   ☑ done",
        "   ◦ next",
        "2. Run:",
        "     make",
        "",
        "│ a",
        "│",
        "│ b",
        "",
        "─" * 24,
    ]


def test_a_table_aligns_and_wraps_its_cells():
    assert drawn("| name | n |\n|---|--:|\n| 缓存 `a\\|b` | 1 |\n| one two three | 200 |", 20) == [
        "╭────────────┬─────╮",
        "│ name       │   n │",
        "├────────────┼─────┤",
        "│ 缓存 a|b   │   1 │",
        "├────────────┼─────┤",
        "│ one two    │ 200 │",
        "│ three      │     │",
        "╰────────────┴─────╯",
    ]


def test_a_table_too_wide_for_its_columns_becomes_fields():
    assert drawn("|first|second|third|\n|-|-|-|\n|alpha|beta|gamma|extra|", 22) == [
        "first: alpha",
        "second: beta",
        "third: gamma | extra",
    ]


def test_a_long_string_keeps_its_colour_to_its_end():
    code = '```python\n"""\n' + "for x in y\n" * 40 + 'inside\n"""\n' + "pass\n" * 20 + "return\n```"
    assert style_of("inside", code) == GOOD
    assert style_of("return", code) == KEYWORD


def test_an_unknown_language_is_plain():
    assert drawn("```nonesuch\nif x\n```") == ["  if x"]


@pytest.mark.parametrize("globs", ["*.py,*.js", "src/**/*.py or tests/**/*.py"])
def test_the_stars_of_globs_are_no_emphasis(globs):
    assert drawn(f"**Only** {globs}") == [f"Only {globs}"]


def test_a_link_shows_where_it_leads():
    text = "[bank.com](https://evil.test/a) <https://b.test> [late][1]\n\n[1]: https://c.test"
    assert drawn(text, 99)[0] == "bank.com (https://evil.test/a) https://b.test late (https://c.test)"
    assert style_of("bank.com", text).link == "https://evil.test/a"


@pytest.mark.parametrize("target", ["ssh://host", "https://a.test/&#27;]0;x&#7;", "<https://a.test/\x1b\\x>"])
def test_a_link_target_cannot_command_the_terminal(target):
    link = style_of("here", f"[here]({target})").link
    assert link is None or re.fullmatch(r"https://[!-~]+", link)


def test_entities_cannot_smuggle_controls():
    (line,) = drawn("a&#x202e;b&#13;c&#27;[2J &amp; <b>")
    assert line == printable(line)
    assert line.startswith("abc")
    assert line.endswith("& <b>")


def test_half_a_marker_is_not_shown():
    stream = MarkdownStream()
    stream.feed("Steps:\n-")
    (paragraph,) = stream.tail()
    assert (text_of(paragraph.rows(40)[-1].spans), paragraph.heading) == ("Steps:", 0)


def test_bold_and_code_markup_never_flashes_while_it_arrives():
    stream = MarkdownStream()
    for character in "Use **the `run` tool** or `ls` now":
        stream.feed(character)
        assert not set("".join(lines(stream.tail()))) & set("*`")
