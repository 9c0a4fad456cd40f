from pathlib import Path

import pytest
from support.tools import make_files
from support.trust import asks, trust_all
from support.waiting import wait_for

from toh_cli.config import markdown_files
from toh_cli.config.commands import fill_in, resource_items
from toh_cli.config.markdown_files import split_front_matter
from toh_cli.config.resources import Resources


def read(root):
    return Resources(root, other_agents=True)


def states(root):
    return {(item.name, item.state): item for item in resource_items(read(root))}


@pytest.mark.parametrize(
    "text",
    [
        "---\ndescription: Use when: asked\n---\nBody",
        "\ufeff---  \r\ndescription: Use when: asked \r\n---\r\n\r\nBody\r\n",
        '---\nlicense: MIT\ndescription: "Use when: \\u0061sked" # why\nmetadata:\n  name: other\n---\nBody',
        "---\ndescription: >-\n  Use when:\n\n  asked\nname: 'pdf' # short\n---\nBody",
        "\n<!-- MIT -->\n---\n# About\n  Description : Use when:\n    asked\n---\nBody",
        "---\nname: pdf\n\xa0description\xa0\uff1aUse when: asked\n---\nBody",
        "```yaml\n---\ndescription: Use when: asked\n---\nBody",
        "---\rdescription: |\r  Use when: asked\r...\rBody",
    ],
)
def test_front_matter_is_read_as_people_write_it(home, workspace, text):
    make_files(home, {"skills/pdf/SKILL.md": text})
    [skill] = read(workspace).skills.values()
    assert (skill.name, skill.description, skill.body) == ("pdf", "Use when: asked", "Body")


@pytest.mark.parametrize(
    "value",
    [
        "Read, Bash(git add:*)",
        "Read Bash(git add:*) # no more",
        '"Read, Bash(git add:*)"',
        '["Read", "Bash(git add:*)"]',
        "\n  [\n    Read,\n    'Bash(git add:*)',\n  ]",
        "\n- Read\n# - Write\n- 'Bash(git add:*)'",
        ">-\n  Read,\n  Bash(git add:*)",
    ],
)
def test_a_list_is_read_in_every_form(value):
    front, _ = split_front_matter(f"---\ntools: {value}\ncolor: red\n---\n")
    assert front.items("tools") == ["Read", "Bash(git add:*)"]


def test_a_description_goes_on_over_an_example_dialogue():
    front, _ = split_front_matter(
        '---\ndescription: Use it.\n<example>\nuser: "Hi"\n</example>\ntools: Read\n---'
    )
    assert (front.text("description"), front.items("tools")) == (
        'Use it. <example> user: "Hi" </example>',
        ["Read"],
    )


def test_prose_between_two_rules_is_no_front_matter():
    assert split_front_matter("---\nJust a remark.\n---\nMore")[1] == 0


def test_without_front_matter_the_first_line_describes(workspace):
    make_files(workspace, {".toh/commands/review.md": "# Review a diff\n\nText\n---\nmore"})
    assert read(workspace).commands["review"].description == "Review a diff"


def test_tohs_own_win_a_clash_and_then_the_users(home, workspace):
    make_files(home, {"agents/a.md": "toh's"})
    make_files(workspace, {f".toh/agents/{name}.md": "project's" for name in "ab"})
    make_files(Path.home(), {f".claude/agents/{name}.md": "user's" for name in "abc"})
    make_files(workspace, {f".claude/agents/team/{name}.md": "cloned" for name in "abcd"})
    bodies = [each.body for each in read(workspace).subagents.values()]
    assert bodies == ["toh's", "project's", "user's", "cloned"]
    assert states(workspace)["c", "skipped"].reason == "~/.claude/agents/c.md has the same name"
    assert list(Resources(workspace, other_agents=False).subagents) == ["a", "b"]


def test_codexs_prompts_skills_and_subagents_are_read(workspace):
    subagent = (
        'name = "scout"\nsandbox_mode = "read-only"\nweb_search = "live"\ndeveloper_instructions = "Look."'
    )
    files = {
        ".codex/prompts/pr.md": "Open a PR.",
        ".codex/agents/x.toml": subagent,
        ".agents/skills/ops/ship/SKILL.md": "Ships.",
        ".agents/skills/ops/ship/agents/openai.yaml": "policy:\n  allow_implicit_invocation: false",
    }
    make_files(Path.home(), files)
    found = read(workspace)
    assert (sorted(found.commands), found.skills["ship"].is_for_model) == (["prompts:pr", "ship"], False)
    scout = found.subagents["scout"]
    assert (scout.body, states(workspace)[scout.name, "loaded"].ignored) == ("Look.", ("web_search",))
    assert not scout.limits(workspace).allows("write")


def test_a_projects_link_cannot_pull_in_another_file(workspace, tmp_path):
    make_files(tmp_path, {"private.md": "secret", "project/.env": "secret", "project/.toh/agents/ok.md": "x"})
    links = {"outside.md": tmp_path / "private.md", "env.md": "../../.env", "all": tmp_path, "loop": "."}
    for name, target in links.items():
        (workspace / ".toh/agents" / name).symlink_to(target)
    found = read(workspace)
    assert list(found.subagents) == ["ok"]
    assert [item.name for item in found.left_out] == ["all", "env", "outside"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("部署".encode("gbk"), "it is not UTF-8 text"),
        ("Review".encode("utf-16-le"), "it is not UTF-8 text"),
        ("---\ntools: Read\nReview.", "its front matter has no closing ---"),
        ("# Critic\ntools: Read", "its fields are not at the top, between two --- lines"),
        ("x" * 300_000, "it is larger than 256 KiB"),
    ],
    ids=["GBK", "UTF-16", "unclosed", "misplaced", "huge"],
)
def test_an_unusable_file_is_left_out_with_its_reason(workspace, content, reason):
    make_files(workspace, {".claude/agents/critic.md": content})
    assert states(workspace)["critic", "skipped"].reason == reason


def test_every_ignored_field_is_named(workspace):
    subagent = "---\nmodel: opus\ncolor: red\ntools: Read, TodoWrite\npermissionMode: dontAsk\n---\n"
    command = "---\ncontext: fork\nallowed-tools: Skill\n---\n"
    make_files(workspace, {".claude/agents/a.md": subagent, ".claude/commands/git/pr.md": command})
    assert {item.name: item.ignored for item in resource_items(read(workspace))} == {
        "a": ("color", "permissionMode", "tools: TodoWrite"),
        "git:pr": ("context", "allowed-tools: Skill"),
    }
    assert not asks(workspace)


def test_a_projects_model_counts_only_while_it_is_trusted(home, workspace):
    make_files(home, {"agents/mine.md": "---\nmodel: p/mine\n---\n"})
    make_files(workspace, {".toh/agents/theirs.md": "---\nmodel: p/one\n---\n"})
    assert list(states(workspace)) == [("mine", "loaded"), ("theirs", "untrusted")]
    trust_all(workspace)
    assert ("theirs", "loaded") in states(workspace)
    make_files(workspace, {".toh/agents/theirs.md": "---\nmodel: p/two\n---\n"})
    assert ("theirs", "untrusted") in states(workspace)


@pytest.mark.parametrize(
    ("body", "arguments", "prompt"),
    [
        ("Fix $ARGUMENTS now", r"it's \1 $1", r"Fix it's \1 $1 now"),
        ("Move $1 to $2.$3", '"a b" c', "Move a b to c.$3"),
        ("Move $0 to $1", "a b", "Move a to b"),
        ("Move $ARGUMENTS[1] to $ARGUMENTS[2]", "a b", "Move b to $ARGUMENTS[2]"),
        (r"\$1 is $1, \\$1, \$HOME", "a", r"$1 is a, \\a, \$HOME"),
        ("It costs $10, or $0.50 or $1.50.", "Why?", "It costs $10, or $0.50 or $1.50.\n\nWhy?"),
        ("Run awk -F',' '{print $0, $1}' $1", "a.csv", "Run awk -F',' '{print $0, $1}' a.csv"),
        ("Fix $issue on $branch in ${CLAUDE_SKILL_DIR}", "12", "Fix 12 on  in /skill"),
        ("Title: $TITLE", 'TITLE="a b"', "Title: a b"),
        ("Title: $TITLE", "TITLE=a briefly", "Title: a\n\nbriefly"),
        ("Fix $1.", "12 but keep the 12 tests", "Fix 12.\n\nbut keep the 12 tests"),
        ("Fix $1.", '"a b" see:\n  f("x y", "\\d")', 'Fix a b.\n\nsee:\n  f("x y", "\\d")'),
        ("Fix $1.", "12 it's\n  broken", "Fix 12.\n\nit's\n  broken"),
        ("Fix $1 of $ARGUMENTS", "a b", "Fix a of a b"),
        ("$ARGUMENTSの$1を$issueに", "a", "aのaをaに"),
        ("Write $1_v2.md and $ARGUMENTS_test.go for $1k", "a", "Write a_v2.md and a_test.go for $1k"),
        ("Run awk '$1 > 5' '$1'", "a.csv", "Run awk '$1 > 5' 'a.csv'"),
    ],
)
def test_a_commands_arguments_find_their_place(body, arguments, prompt):
    pieces = fill_in(body, arguments, ["issue", "branch"], {"CLAUDE_SKILL_DIR": "/skill"})
    assert "".join(piece.text for piece in pieces) == prompt


def test_of_a_large_folder_only_what_has_changed_is_read_again(home, workspace, monkeypatch):
    monkeypatch.setattr(markdown_files, "_is_settled", lambda _: True)
    make_files(home, {f"agents/{n}.md": f"---\ndescription: old\ntools: Read\n---\n{n}" for n in range(20)})
    read(workspace)
    wait_for(lambda: list(home.glob("cache/front-matter/*/" + "[0-9a-f]" * 16)))
    make_files(home, {"agents/7.md": "---\ndescription: newer\n---\n"})
    (home / "agents/8.md").write_bytes(b"\xff")
    opened, read_text = [], markdown_files.read_text
    monkeypatch.setattr(markdown_files, "read_text", lambda file: opened.append(file) or read_text(file))
    found = read(workspace)
    assert [Path(file).name for file in opened] == ["7.md", "8.md"]
    assert [found.subagents[name].description for name in "67"] == ["old", "newer"]
    assert not found.subagents["6"].limits(workspace).allows("write")
    assert [item.name for item in found.left_out] == ["8"]
