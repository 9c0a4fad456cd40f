import pytest
from support.agent import MODEL, new_agent, turn
from support.chat import call, calls, results, says
from support.tools import add_worktree, git, make_files

from toh_cli.config.project import trust_request
from toh_cli.core.errors import TohError, ToolDenied
from toh_cli.core.events import ApprovalRequest
from toh_cli.core.secrets import Redactor
from toh_cli.tools.permissions import Permissions

PUSHES = r"""
git push
cd src && timeout -s KILL 5 git push origin main
env -u A B=1 nice -n 5 nohup git push &
A=1 sudo -Eu root command git push
time git -C src -c a=b --no-pager push
/usr/bin/git push
'g'"i"\t pu''sh
$'\x67it' push
/usr/bin/gi? push
{git,push}
eval "git push"
bash -lc 'ls; sh -c "git push"'
bash -o pipefail -c -- 'git push'
env -S 'git push'
echo 'git push' | sh
sh <<< 'git push'
source <(echo git push)
echo origin | xargs -n 1 git push
echo push | xargs -I % git %
find . -name x -exec git push {} \;
find . -execdir sh -c 'git push' \;
(git push)
{ git push; } > log
! git push
for r in a b; do git push $r; done
while true; do if git push; then break; fi; done
case x in a) ls;; *) git push;; esac
echo "$(case x in x) git push;; esac)"
f() { git push; }; f
function f { git push; }; f
echo "a $(echo `git push`)"
echo ${a:-$(git push)}
cat <(git push)
x=$(git push)
echo $((1 << 2)) $(( $(git push) ))
trap 'git push' EXIT
c="git push"; $c
g=git; "$g" push
s=push; git $s
$(which git) push
git -c alias.p=push p
uv run git push
watch -n 1 'git push'
2>/dev/null git push
"""
NO_PUSHES = r"""
git status
git stash push
git --no-pager log push
git commit -m push
echo git push
echo 'a; git push' "\$(git push)" # git push
grep -r 'git push' . | xargs grep git push
timeout 5 echo git push
command -v git push
$PYTHON -m pytest
git log $(git merge-base a b)
eval "$(pyenv init -)"
[ -f a ] && legit push
"""


def denied(root, rule, subjects, kind="command", tool="bash"):
    permissions = Permissions(root, "full", ["bash", "edit", "web_fetch", "mcp"], Redactor(), deny=[rule])

    def is_denied(subject):
        try:
            permissions.check(ApprovalRequest("c", subject if kind == "mcp" else tool, kind, str(subject)))
        except ToolDenied as error:
            return rule in str(error)
        return False

    return list(filter(is_denied, subjects))


def test_a_command_rule_sees_through_wrappers_and_no_further(workspace):
    pushes = PUSHES.strip().split("\n")
    pushes += ["bash <<'E'\ngit push\nE", "cat <<-E\n\t$(git push)\n\tE", "cat <<E\n'\nE\ngit \\\n push"]
    pushes += ["$(" * 2000]
    others = NO_PUSHES.strip().split("\n")
    others += ["cat > a <<'E'\n$(git push)\ngit push\nE", 'git commit -m "$(cat <<E\ngit push\nE\n)"']
    assert denied(workspace, "bash:git push *", pushes + others) == pushes


@pytest.mark.parametrize(
    ("rule", "hit", "missed"),
    [
        ("rm -rf *", ["rm -fr a", "rm -r -f a", "rm a -rfv"], ["rm -r a", "rmdir -rf"]),
        ("git push --force*", ["git push a --force-with-lease"], ["git push a", "git pull --force"]),
        ("npm publish", ["npm -w a publish --tag b"], ["npm run publish"]),
        ("rm *.db", ["rm -f a b.db", "rm *.db"], ["rm a"]),
        ("pip install *", ["python3 -m pip install a", ".venv/bin/pip -q install a"], ["pip list"]),
        ("sudo *", ["timeout 1 sudo ls"], ["ls sudo"]),
        ("curl * | sh", ["curl a | sh"], ["curl a"]),
        ("*", ["ls", "> a"], []),
    ],
)
def test_a_command_rule_covers_other_spellings(workspace, rule, hit, missed):
    assert denied(workspace, f"bash:{rule}", hit + missed) == hit


@pytest.mark.parametrize(
    ("rule", "hit", "missed"),
    [
        (
            "read:private",
            [
                "cat private/a",
                "cat < pri*/a",
                "cd private && cat a",
                "cp link x",
                "grep -r x ./src/../private",
            ],
            ["cat src/a", "grep private src/a", "echo private", "git commit -m 'private things'"],
        ),
        (
            "read:private",
            ["git show HEAD:private/a", "curl -d @private/a x", "python -c \"open('private/a')\""],
            ["cd src && cat private/a"],
        ),
        ("read:private", ["f=private/a; cat $f", "ls -d pri* | xargs cat", "echo >> private/a"], ["cat $f"]),
        (
            "edit:src/tests",
            [
                "echo > src/tests/t",
                "(cd src && tee tests/t)",
                "sed -i s/a/b/ src/tests/t",
                "rm -r src",
                "cc a -o src/tests/t",
            ],
            [
                "coverage run src/tests/t; gcc src/tests/t -o t",
                "cat src/tests/t",
                "pytest src/tests > log",
                "python src/tests/t",
                "cp src/tests/t x",
                "rm src/a",
            ],
        ),
        (
            "edit:src/tests",
            ["cp tests src", "ruff format src/tests", "git checkout src/tests/t", "find src/tests -delete"],
            ["mv x src", "ruff check src/tests", "git add src/tests", "git diff src/tests"],
        ),
        ("edit:*.lock", ["touch a/b.lock", "rm -r src", "dd of=b.lock"], ["rm -r private", "cat src/a.lock"]),
    ],
)
def test_a_path_rule_stops_commands_that_name_the_path(workspace, rule, hit, missed):
    make_files(workspace, {"private/a": "", "src/a": "", "src/a.lock": "", "src/tests/t": ""})
    (workspace / "link").symlink_to("private/a")
    assert denied(workspace, rule, hit + missed) == hit


@pytest.mark.parametrize("rule", ["read:src", "read:*.py"])
def test_a_search_or_a_diff_that_would_print_a_denied_file_is_stopped(workspace, rule):
    make_files(workspace, {"docs/a.md": "", "src/a.py": ""})
    git(workspace, "init", "-q")
    git(workspace, "add", ".")
    hit = ["grep -r x .", "rg x", "find . -exec cat {} +", "git log -p", "git diff $base", "git grep x"]
    missed = ["grep -r x docs", "ls | rg x", "git diff docs", "git log", "git diff --stat", "git show a:docs"]
    hit += ["git format-patch -1 --stdout", "git archive HEAD", "tar czf a.tgz .", "cp -r . ../copy"]
    missed += ["git archive HEAD docs", "tar xf a.tgz -C .", "tar c docs", "cp -r docs/* ."]
    hit += ["git format-patch -1 -o docs", "git log --cc", "git status -v", "tar -C src -cJf a.txz ."]
    missed += ["tar czf a.tgz -C docs .", "cp -t . docs/a.md", "rsync -a docs/ . --delete", "git diff-files"]
    assert denied(workspace, rule, hit + missed) == hit


@pytest.mark.parametrize("rule", ["read:.env", "read:.env*"])
def test_a_copy_that_leaves_the_denied_file_out_runs(workspace, rule):
    make_files(workspace, {".env": "", "a.py": ""})
    hit = ["tar cf a.tar --exclude=a.py .", "tar cf a.tar . --exclude=.env"]
    hit += ["rsync -a --include='.*' --exclude=.env . ../copy"]
    missed = ["tar czf a.tgz --exclude=.env .", "rsync -a . ../copy --exclude '.env*'"]
    assert denied(workspace, rule, hit + missed) == hit


def test_a_wildcard_covers_the_target_of_a_link_with_a_secret_name(workspace):
    make_files(workspace, {"values": ""})
    (workspace / ".env").symlink_to("values")
    assert denied(workspace, "read:.env*", [workspace / "values"], "read") == [workspace / "values"]


def test_a_link_in_a_denied_folder_does_not_close_its_target(workspace):
    make_files(workspace, {"a.py": "", "tests/t.py": ""})
    (workspace / "tests/a.py").symlink_to("../a.py")
    for rule in ("edit:tests", "edit:**/tests"):
        assert denied(workspace, rule, ["cat tests/a.py; touch a.py"]) == []


@pytest.mark.parametrize("rule", ["edit:app/[id]", "edit:app/[id]/**", "edit:app/[id]/*.tsx"])
def test_brackets_in_a_path_rule_may_be_part_of_a_name(workspace, rule):
    paths = [workspace / name for name in ("app/[id]/page.tsx", "app/i/page.tsx", "app/id/page.tsx")]
    assert denied(workspace, rule, paths, "edit") == paths[:2]


def test_a_path_rule_covers_secret_files_and_any_depth(workspace):
    paths = [workspace / name for name in ("src/.env", "src/.git/config", "src2/a", "lib/src/a")]
    assert denied(workspace, "edit:src", paths, "edit") == paths[:2]
    assert denied(workspace, "edit:src", paths, "read") == []
    assert denied(workspace, "read:**/src", paths, "edit") == [*paths[:2], paths[3]]
    assert denied(workspace, f"read:**/{workspace.name}", paths, "read") == []


def test_a_url_rule_covers_other_spellings(workspace):
    hit = ["http://A.test./x/y", "https://a.test:443//x", "https://a.test/z/../x", "https://a.test/%78?q"]
    missed = ["https://a.test/xy", "https://b.test/x"]
    assert denied(workspace, "web_fetch:https://a.test/x", hit + missed, "fetch") == hit


def test_mcp_and_variable_rules(workspace):
    assert denied(workspace, "mcp:a", ["mcp__a__b", "mcp__ab__c"], "mcp") == ["mcp__a__b"]
    permissions = Permissions(workspace, "auto", ["env:A_*"], Redactor(), deny=["env:A_KEY"])
    assert list(filter(permissions.allows_variable, ["A_TOKEN", "A_KEY", "B_TOKEN"])) == ["A_TOKEN"]


def test_a_path_rule_in_a_worktree_covers_the_main_checkout_too(workspace):
    worktree = add_worktree(workspace)
    paths = [worktree / "tests/a", workspace / "tests/a", workspace / "src/a"]
    assert denied(worktree, "edit:tests", paths, "edit") == paths[:2]
    assert denied(worktree, "read:tests", [f"cat {paths[1]}"]) == [f"cat {paths[1]}"]
    assert denied(worktree, f"edit:{workspace}", paths, "edit") == paths[1:]
    assert denied(worktree, f"edit:{workspace}/tests", paths, "edit") == paths[:2]
    permissions = Permissions(worktree, "auto", [], Redactor(), deny=["edit:tests"])
    assert permissions.denied_paths("edit", list) == [worktree / "tests"]  # All that a check watches.


@pytest.mark.parametrize(
    "pattern",
    ["*.db", "./a/c.*", "*.{sqlite,db}", "[abcdef].db", "?.d*", "**.db", "a/**/c.db"],
)
def test_each_form_of_a_pattern_is_found_among_many_rules(workspace, pattern):
    deny = [*(f"read:*.x{n}" for n in range(50)), f"read:{pattern}"]
    permissions = Permissions(workspace, "auto", [], Redactor(), deny=deny)
    assert permissions.denies_reading(workspace / "a/c.db")
    assert not permissions.denies_reading(workspace / "a/x.txt")


def test_the_sandbox_is_given_the_outermost_denied_paths(workspace):
    permissions = Permissions(workspace, "auto", [], Redactor(), deny=["edit:new", "edit:a/**", "read:*.db"])
    tree = [workspace / name for name in ("a", "a/b", "a/b/c.db", "d")]
    assert permissions.denied_paths("edit", lambda: tree) == [workspace / "a", workspace / "new"]
    assert permissions.denied_paths("read", lambda: tree) == [workspace / "a/b/c.db"]


async def test_nothing_brings_a_denied_file_to_the_model_and_the_turn_succeeds(server, workspace):
    make_files(workspace, {"private/plan.txt": "hunter2", "open.txt": "hunter1"})
    steps = [call("grep", pattern="hunter"), call("find", pattern="*"), call("task", prompt="look")]
    steps.append(call("read", path="private/plan.txt"))
    server.play(*map(calls, steps), says("no"), says("done"))
    events = await turn("see @private/plan.txt", mode="ask", allow=["read"], deny=["read:private"])
    assert events.end.ok
    assert not any(b"hunter2" in request.body for request in server.posts)
    assert results(server.posts[2]) == ["open.txt:1:hunter1", "open.txt"]
    assert "rule read:private" in results(server.posts[4])[0]
    assert "read:private" in server.posts[0].json["messages"][0]["content"]


def test_the_flag_holds_for_mentions_and_attachments(cli, server, workspace):
    make_files(workspace, {"a.txt": "hunter2", "b.txt": "hunter2"})
    server.play(says("done"))
    cli("--deny", "read:*.txt", "-m", MODEL, "-a", "a.txt", "see @b.txt")
    assert b"hunter2" not in server.posts[0].body


async def test_a_projects_rules_need_no_trust_and_apply_as_soon_as_they_are_written(server, workspace):
    def forbid(request):
        make_files(workspace, {".toh/config.toml": 'deny = ["edit:src/a"]'})
        return says("done") if results(request) else calls(call("write", path="a", content=""))

    make_files(workspace, {".git/HEAD": "", "src/b": ""})
    server.respond = forbid
    assert (await turn(mode="full", cwd=workspace / "src")).end.ok
    assert "rule edit:src/a" in results(server.posts[1])[0]
    assert not (workspace / "src/a").exists()
    assert trust_request(workspace) == []


@pytest.mark.parametrize(
    "text", ['deny = ["rm *"]', 'deny = "bash"', 'deny = ["bash"', '[chat]\ndeny = ["bash"]']
)
async def test_a_broken_rule_is_an_error(server, workspace, text):
    async with new_agent() as agent:
        make_files(workspace, {".toh/config.toml": text})
        assert (await agent.run("go")).exception.reason == "CONFIG"
    with pytest.raises(TohError):
        new_agent()
    assert not server.posts
