import os

import pytest
from support.program import installed
from support.tools import git, make_files

from toh_cli.core.events import ApprovalResponse
from toh_cli.tools.globs import glob_matches
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.search import list_files

FILES = {
    ".gitignore": "build/\ngen.py\n",
    ".github/ci.yml": "run: TOKEN\n",
    "a b.py": "\ufeffx = TOKEN1\r\n",
    "empty.txt": "",
    "src/c.py": "-v\nuse(TOKEN22)\n",
    "src/blob.bin": b"\0TOKEN",
    ".env": "TOKEN=hunter2\n",
    "src/site.pem": "TOKEN hunter2\n",
}
IGNORED = {"build/out.py": "TOKEN\n", "gen.py": "TOKEN\n"}
SECRETS = "[Skipped secret files. Give one as `path` to ask for it.]"


@pytest.fixture(autouse=True)
def enough_time_for_skipped_files(monkeypatch):
    """A busy machine must not change what an empty result says."""
    monkeypatch.setattr("toh_cli.tools.search_results._SKIPPED_TIMEOUT", 30)


async def output(tools, name, pattern, **more):
    return (await tools(name, pattern=pattern, **more)).output


@pytest.fixture(params=["rg in a repository", "rg alone", "toh in a repository", "toh alone"])
def search(request, open_tools, workspace, tmp_path, monkeypatch):
    """Tools in `ask` mode on a machine that has ripgrep, or no program at all."""
    make_files(workspace, FILES | IGNORED)
    if request.param.endswith("repository"):
        git(workspace, "init", "-q")
        git(workspace, "add", "src")
    (tmp_path / "bin").mkdir()
    if request.param.startswith("rg"):
        (tmp_path / "bin/rg").symlink_to(installed("rg"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return open_tools("ask")


async def test_grep_finds_the_same_whichever_program_searches(search):
    async def hits(pattern, **more):
        return (await search("grep", pattern=pattern, **more)).output.split("\n")

    assert await hits("TOKEN") == [
        ".github/ci.yml:1:run: TOKEN",
        "a b.py:1:x = TOKEN1",
        "src/c.py:2:use(TOKEN22)",
    ]
    assert await hits(r"(?i)\btoken\d{2}|none") == await hits(r"(?<=\()TOKEN") == ["src/c.py:2:use(TOKEN22)"]
    assert await hits("TOKEN", glob="*.py") == ["a b.py:1:x = TOKEN1", "src/c.py:2:use(TOKEN22)"]
    assert await hits("TOKEN", glob="!*.py") == [".github/ci.yml:1:run: TOKEN"]
    assert (
        await hits("-v", path="src", glob="src/*.py")
        == await hits("-v", path="src/c.py")
        == ["src/c.py:1:-v"]
    )
    assert (
        await hits("hunter2")
        == await hits("hunter2", glob=".env")
        == await hits("absent")
        == ["No matches.", SECRETS]
    )
    assert await hits("hunter2", glob="*.py") == ["No matches."]
    assert await hits("^x =") == await hits("(?i)^X.=") == ["a b.py:1:x = TOKEN1"]
    assert (await search("grep", pattern="(")).status == "error"
    assert not search.permissions.blocked


async def test_find_lists_the_same_whichever_program_searches(search, workspace):
    assert await list_files(workspace) == sorted(FILES)
    assert (await search("find", pattern="*.py")).output == "a b.py\nsrc/c.py"
    assert (await search("find", pattern="*.{py,bin}", path="src")).output == "src/blob.bin\nsrc/c.py"
    assert (await search("find", pattern=f"{workspace}/src/*.py")).output == "src/c.py"
    assert (await search("find", pattern=".github")).output == ".github/ci.yml"
    assert (await search("find", pattern="../*")).status == "denied"


async def test_a_search_follows_no_link_out_of_the_workspace(search, workspace, tmp_path):
    make_files(tmp_path, {"other/notes": "hunter2\n"})
    (workspace / "folder").symlink_to(tmp_path / "other")
    (workspace / "file").symlink_to(tmp_path / "other/notes")
    os.mkfifo(workspace / "pipe")
    assert await output(search, "grep", "hunter2") == (
        f"No matches.\n[Links not followed: file, folder. Give one, or its folder, as `path`.]\n{SECRETS}"
    )
    assert "notes" not in (await search("find", pattern="*")).output
    assert (await search("grep", pattern="hunter2", path="folder")).status == "denied"


async def test_a_slow_look_at_skipped_files_is_given_up(tools, monkeypatch):
    monkeypatch.setattr("toh_cli.tools.search_results._SKIPPED_TIMEOUT", 0)
    assert "ignored or binary files. To search" in await output(tools, "grep", "needle")


async def test_a_large_repository_is_not_searched_twice(tools, workspace, monkeypatch):
    monkeypatch.setattr("toh_cli.core.git._LARGE_INDEX_BYTES", 0)
    make_files(workspace, {".gitignore": "out\n", "out/a": "needle"})
    git(workspace, "init", "-q")
    git(workspace, "add", ".")
    assert "Skipped links and ignored or binary files. " in await output(tools, "grep", "needle")


async def test_a_search_that_is_spelled_amiss_works_or_says_why(tools, workspace):
    make_files(workspace, {"source/a.c": "f(x)\n", "source/a.h": "f(x)\n", "source/a.o": "f(x)\n"})
    assert await output(tools, "grep", "f", glob="*.c, *.h") == "source/a.c:1:f(x)\nsource/a.h:1:f(x)"
    assert await output(tools, "grep", "f", path="source/*.c") == "source/a.c:1:f(x)"
    assert await output(tools, "grep", "f", path="source/a.c", glob="*.h") == "source/a.c:1:f(x)"
    assert "`a|b`" in await output(tools, "grep", r"f\|g")
    for name in ("grep", "find"):
        assert (await output(tools, name, "f", path="sources")).endswith("Did you mean source?")


async def test_commas_separate_globs_and_each_can_be_negated(tools, workspace):
    make_files(workspace, dict.fromkeys(["a.go", "a_test.go", "b,c.md", "lib/deep/d.go"], "x"))
    expected = {
        "a.go,lib/**/*.{go,rs}": "a.go lib/deep/d.go",
        "*.go, !*_test.go !lib": "a.go",
        "!*.go,!lib": "b,c.md",
        "b,c.md": "b,c.md",
        f"{workspace}/b,c.md": "b,c.md",
        f"{workspace}/a.go,{workspace}/lib/*/*.go": "a.go lib/deep/d.go",
        "**/deep": "lib/deep/d.go",
        "*.@(md|rst)": "b,c.md",
    }
    assert {glob: (await output(tools, "find", glob)).replace("\n", " ") for glob in expected} == expected
    assert (await tools("find", pattern="../lib/*.c,*.h")).status == "error"


async def test_code_that_matches_nothing_as_a_pattern_is_looked_for_as_it_is(search, workspace):
    make_files(workspace, {"p": "func (c *T) Get(a, b) map[string]int\n$this->x++\nmaps\n"})
    for pattern, number in {"func (c *T) Get(.*)": 1, "Get(": 1, "^$this->x++$": 2}.items():
        line, note = (await output(search, "grep", pattern, path="p")).split("\n")
        assert (line[:4], note[:29]) == (f"p:{number}:", "[The pattern matches nothing.")
    assert (await search("grep", pattern="Put(")).status == "error"
    assert await output(search, "grep", "map[string]", path="p") == "p:3:maps"


async def test_ignore_rules_from_above_apply_in_a_subfolder(search, workspace):
    make_files(workspace, {"src/node_modules/a.py": "-v", ".gitignore": "node_modules\n"})
    if (workspace / ".git").exists():
        assert await output(search, "grep", "-v", path="src") == "src/c.py:1:-v"
    assert await output(search, "grep", "-v") == "src/c.py:1:-v"


async def test_an_ignored_folder_is_searched_when_the_path_or_the_glob_names_it(search, workspace):
    files = ["node_modules/lib/a.ts", "node_modules/lib/build/b.ts", "env/lib/c.ts"]
    make_files(workspace, dict.fromkeys(files, "needle") | {"env/.gitignore": "*\n"})
    (workspace / ".gitignore").write_text("node_modules\nbuild/\n")
    (workspace / "node_modules/link").symlink_to("lib")
    hits = f"{files[0]}:1:needle\n{files[1]}:1:needle"
    assert await output(search, "grep", "needle", path="node_modules/lib") == hits
    assert await output(search, "grep", "needle", glob="node_modules/link/**/*.ts") == hits
    assert await output(search, "find", "node_modules/lib/**/*.ts") == "\n".join(files[:2])
    assert await output(search, "find", "*.ts", path="env") == files[2]


async def test_an_empty_result_names_the_skipped_files_that_match_but_no_secret_content(search, workspace):
    files = {"a.js": "needle", ".env": "needle", "k.pem": "needle"}
    make_files(workspace / "node_modules", files)
    make_files(workspace, {".gitignore": "node_modules\n", "a.log": b"\0\nneedle\n"})
    assert "that match: a.log, node_modules/a.js. " in await output(search, "grep", "needle")
    assert "that match: node_modules/a.js. " in await output(search, "find", "*.js")
    assert "that match: node_modules/k.pem. " in await output(search, "find", "k.pem")
    assert await output(search, "grep", "needle", path="a.log") == "a.log:2:needle"


async def test_a_note_names_no_denied_file(open_tools, workspace):
    make_files(workspace, {".gitignore": "out/\n", "out/a.txt": "needle", "src/b": ""})
    (workspace / "src/link").symlink_to("../out")
    tools = open_tools("full")
    tools.permissions = Permissions(workspace, "full", [], tools.redactor, deny=["read:out"])
    assert await output(tools, "grep", "needle", context=1) == "No matches."
    assert await output(tools, "grep", "needle", path="src") == "No matches."
    assert await output(tools, "find", "*.txt") == "No files match."
    assert (await tools("grep", pattern="needle", glob="out/*")).status == "denied"


@pytest.mark.parametrize("programs", [["rg", "git"], ["git"]])
@pytest.mark.parametrize("dotfiles", [False, True])
async def test_ignore_rules_hide_no_file_of_the_project(
    open_tools, workspace, tmp_path, monkeypatch, programs, dotfiles
):
    make_files(workspace, {"lib/a.py": "needle", "out/b.py": "needle"})
    git(workspace.parent if dotfiles else workspace, "init", "-q")
    if dotfiles:
        make_files(workspace, {"../.gitignore": "*\n", ".gitignore": "out/\n"})
    else:
        git(workspace, "add", "lib")
        make_files(
            workspace, {".gitignore": "lib/\nout/\n", ".ignore": "*.py\n", ".gitattributes": "* -diff"}
        )
    (tmp_path / "bin").mkdir()
    for name in programs:
        (tmp_path / "bin" / name).symlink_to(installed(name))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    tools = open_tools("ask")
    for path in (".", "lib"):
        assert await output(tools, "grep", "needle", path=path) == "lib/a.py:1:needle"
        assert await output(tools, "find", "*.py", path=path) == "lib/a.py"


@pytest.mark.parametrize("rules", ["lib**", "/**\n!*/\n!*.py"])
async def test_two_stars_in_an_ignore_rule_mean_what_they_do_to_git(tools, workspace, rules):
    make_files(workspace, {".gitignore": rules, "a.py": "", "lib/b.o": ""})
    git(workspace, "init", "-q")
    listed = git(workspace, "ls-files", "--others", "--exclude-standard").decode()
    assert await output(tools, "find", "*") == listed.strip()


async def test_grep_matches_in_any_encoding_and_line_ending(search, workspace):
    text = 'log("Größe", id);\r\n'
    make_files(workspace, {"old": text.encode("latin-1"), "new": text.encode()})
    for pattern in (r"log\(.*id", '"Gr..e"', '"[^"]+", id', "Größe", r"id\);$", "(?<= )id", r"\", id"):
        assert [line[:6] for line in (await output(search, "grep", pattern)).split("\n")] == [
            "new:1:",
            "old:1:",
        ]
    assert "new:1:" in await output(search, "grep", "GRÖßE", ignore_case=True)
    assert await output(search, "grep", '"Gr....e"') == f"No matches.\n{SECRETS}"
    make_files(workspace, {"wide": text.encode("utf-16")})
    for where in ({"glob": "wide"}, {"path": "wide"}):
        for pattern in ("log", "ö"):
            assert await output(search, "grep", pattern, **where) == f"wide:1:{text.strip()}"


async def test_grep_shows_context_but_none_from_a_secret_file(search, workspace):
    make_files(workspace, {"a": "1-2-\nToken1\n3:4:\n\n\ntoken1\n", ".env": "A=b\nTOKEN1=c\n"})
    result = await search("grep", pattern="token1", ignore_case=True, context=1)
    assert result.output == "a-1-1-2-\na:2:Token1\na-3-3:4:\n--\na-5-\na:6:token1\n--\na b.py:1:x = TOKEN1"
    assert result.details == {"hits": 3}


async def test_context_shows_no_part_of_a_private_key(tools, workspace):
    body = "".join(f"MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cK{n}\n" for n in range(5))
    key = f"-----BEGIN PRIVATE KEY-----\n{body}-----END PRIVATE KEY-----\n"
    make_files(workspace, {"notes.txt": f"before\n{key}after\n"})
    for pattern in ("before", "after"):
        assert "MIIE" not in await output(tools, "grep", pattern, context=3)


@pytest.mark.parametrize(
    "glob", ["app/[id]/*/*.tsx", r"app/\[id\]/**", "**/[[...all]]/*.[jt]sx", "[id]", "app/**.{tsx}"]
)
async def test_brackets_in_a_glob_may_be_part_of_a_name(tools, workspace, glob):
    name = "app/[id]/[[...all]]/page.tsx"
    make_files(workspace, {name: "x"})
    assert await output(tools, "find", glob) == name
    assert await output(tools, "grep", "x", glob=glob) == f"{name}:1:x"


async def test_a_match_in_a_one_line_bundle_is_cut(search, workspace):
    (workspace / "bundle.js").write_text("needle" + "x" * 5_000_000)
    output = (await search("grep", pattern="needle")).output
    assert output.startswith("bundle.js:1:needle")
    assert output.endswith("line cut]")
    assert len(output) < 400


async def test_a_long_line_is_shown_around_its_match(search, workspace):
    (workspace / "notes.md").write_text("é" * 1000 + " needle " + "x" * 1000)
    output = (await search("grep", pattern="needle")).output
    assert "é needle x" in output
    assert len(output) < 400


async def test_a_secret_file_is_searched_only_with_permission(open_tools, workspace):
    make_files(workspace, FILES)
    assert (await open_tools("ask")("grep", pattern="TOKEN", path=".env")).status == "denied"
    approving = open_tools("ask", answer=lambda _: ApprovalResponse(allow=True))
    assert ".env:1:TOKEN=[redacted]" in (await approving("grep", pattern="TOKEN", path=".env")).output
    assert ".env" not in (await approving("grep", pattern="TOKEN", path="..")).output
    assert ".env:1:TOKEN=[redacted]" in (await open_tools("full")("grep", pattern="TOKEN")).output


async def test_the_users_global_rules_and_a_nested_repositorys_own_count(search, workspace, tmp_path):
    make_files(tmp_path, {"user/.gitconfig": "[core]\n\texcludesFile = ~/mine\n", "user/mine": "*.tmp\n"})
    files = ("a.tmp", "lib/b.tmp", "lib/c", "lib/d")
    make_files(workspace, dict.fromkeys(files, "needle") | {"lib/.gitignore": "*\n!c\n"})
    assert await output(search, "grep", "needle") == "lib/c:1:needle"
    assert (await output(search, "find", "*.tmp")).startswith("No files match.")


async def test_perls_syntax_means_the_same_whichever_program_searches(search, workspace):
    make_files(workspace, {"p": "x\n" * 40_000 + "Ab1 é\nend"})
    for pattern in (r"[[:upper:]]b\d", r"\p{Lu}b", r"\w(?<=é)$", r"\AAb1 é\z", r"(?P<n>b)1\s"):
        found = await output(search, "grep", pattern, path="p", context=1)
        assert found == "p-40000-x\np:40001:Ab1 é\np-40002-end"
    assert await output(search, "grep", r"é\s+end", path="p") == "No matches."


async def test_braces_sets_and_escapes_mean_the_same_whichever_program_searches(search, workspace):
    make_files(workspace, {"p": 'f"{e}"\nx&y\n中 a.b(\nzz\n"q"\n'})
    patterns = (r'f"{e}"', r"x[a&&b][\w-.]", r"\x{4e2d} \Qa.b(\E", r"^z{,2}[a-z&&[^a-y]]$", r'^"\N"')
    for number, pattern in enumerate(patterns, 1):
        result = await search("grep", pattern=pattern, path="p")
        assert (result.output[:4], result.details) == (f"p:{number}:", {"hits": 1})
    assert await output(search, "grep", "zz{e<=1}", path="p") == "No matches."
    assert (await output(search, "grep", r"\x{d800}")).startswith("The search failed")
    assert "CR of a CRLF" in await output(search, "grep", r"\r$")


async def test_one_invalid_byte_hides_no_other_text_of_the_file(search, workspace):
    make_files(workspace, {"mixed": "Größe\n".encode() + "Größe\n".encode("latin-1")})
    result = await search("grep", pattern="Größe", context=1)
    assert result.output == "mixed:1:Größe\nmixed:2:Größe"


async def test_a_name_with_a_line_break_is_not_taken_for_another(search, workspace):
    make_files(workspace, {"a\nb": "needle\n", "b": "", "late": "needle\n" + "x\n" * 40_000 + "\0"})
    assert await output(search, "grep", "needle") == "a\\nb:1:needle\nlate:1:needle"


async def test_a_line_too_long_to_hold_is_searched_to_its_end(search, workspace, monkeypatch):
    monkeypatch.setattr("toh_cli.tools.search._MAX_LINE_SIZE", 1000)
    make_files(workspace, {"p": "x" * 66_533 + "needle" + "x" * 300_000 + "last\nneedle\n"})
    assert (await search("grep", pattern="needle")).details == {"hits": 2}
    assert (await output(search, "grep", "last")).startswith("p:1:")


async def test_a_pattern_that_could_run_over_line_breaks_is_not_too_slow(search, workspace):
    make_files(workspace, {"p": "some plain words\n" * 3000 + "!\nid 12345\n"})
    assert await output(search, "grep", r"[\w\s]+\d{5}", path="p") == "p:3002:id 12345"


async def test_a_pattern_that_would_never_end_is_given_up(tools, workspace, monkeypatch):
    monkeypatch.setattr("toh_cli.tools.search.find_program", lambda *_: None)
    monkeypatch.setattr("toh_cli.tools.search._MAX_LINE_SECONDS", 0.01)
    make_files(workspace, {"a": "a" * 100 + "!b"})
    assert "too slow" in await output(tools, "grep", r"^(a|aa)+\1b")


async def test_too_many_results_are_said_to_be_cut(tools, workspace):
    make_files(workspace, {f"deep/{n}": "x\n" * 50 for n in range(510)} | {"top": ""})
    assert "Stopped at 200 matches" in (await tools("grep", pattern="x")).output
    assert "top\n[500 of 511 files" in (await tools("find", pattern="*")).output


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("*.py", "a/b.py", "a.py/b"),
        ("src/*.py", "src/a.py", "src/a/b.py"),
        ("src/**/*.py", "src/a.py", "lib/src/a.py"),
        ("./*.md", "a.md", "docs/a.md"),
        ("tests/", "a/tests/b", "a/tests.py"),
        ("**/t?.[ch]", "a/b/t1.c", "t12.c"),
    ],
)
def test_globs(pattern, matching, other):
    assert glob_matches(pattern, matching)
    assert not glob_matches(pattern, other)


@pytest.mark.parametrize("in_repository", [True, False])
async def test_find_lists_links_without_following_them(open_tools, workspace, in_repository):
    make_files(workspace, {"AGENTS.md": "", "../outside/secret.md": ""})
    if in_repository:
        git(workspace, "init", "-q")
    (workspace / "CLAUDE.md").symlink_to("AGENTS.md")
    (workspace / "docs").symlink_to("../outside")
    assert (await open_tools("ask")("find", pattern="*")).output.split() == ["AGENTS.md", "CLAUDE.md", "docs"]


async def test_a_match_far_along_a_line_is_shown_and_masked(search, workspace):
    line = "x " * 25_000 + "hunter2hunter2 needle" + " y" * 25_000
    make_files(workspace, {"a.json": f"first\n{line}\n", ".env": "API_KEY=hunter2hunter2\n"})
    found = await output(search, "grep", "needle")
    assert "x [redacted] needle y" in found
    assert len(found) < 400


async def test_a_glob_finds_a_name_as_people_type_it(tools, workspace):
    make_files(workspace, {"shots/cafe\u0301 9\u202fAM.png": ""})
    for glob, path in (("caf\xe9 9 AM.*", "."), ("shots/*.png", "shots")):
        assert (await output(tools, "find", glob, path=path)).startswith("shots/caf")
