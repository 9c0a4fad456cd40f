import asyncio
import os
import re
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from support.program import needs
from support.tools import git, make_files
from support.waiting import PATIENCE, until

from toh_cli.core.events import ApprovalResponse, Notice
from toh_cli.tools.process import Launch
from toh_cli.tools.sandbox import Seatbelt, sandbox_status
from toh_cli.tools.sandbox.confinement import Sandbox
from toh_cli.tools.sandbox.layout import Layout

WORKS, REASON = sandbox_status(Path(__file__).parent)
needs_sandbox = pytest.mark.skipif(not WORKS, reason=f"no sandbox: {REASON}")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap's behaviour")


@pytest.fixture
def outside():
    """A scratch folder that is not under /tmp, where the sandbox has a folder of its own."""
    with tempfile.TemporaryDirectory(prefix="toh-test-", dir="/var/tmp") as folder:
        yield Path(folder).resolve()


@pytest.fixture
def auto(open_tools):
    return open_tools("auto")


@needs_sandbox
async def test_a_command_writes_only_to_the_workspace_and_its_temp_folder(auto, workspace, outside):
    (workspace / "link").symlink_to(outside)
    command = f"touch in {outside}/a link/b; echo kept > $TMPDIR/t"
    assert "in the sandbox" in (await auto("bash", command=command)).output
    assert (await auto("bash", command="cat $TMPDIR/t")).output == "kept"
    assert sorted(os.listdir(workspace)) == ["in", "link"]
    assert not os.listdir(outside)
    assert not auto.permissions.blocked


@needs_sandbox
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
async def test_root_is_told_why_it_cannot_write_in_another_users_workspace(auto, workspace):
    workspace.chmod(0o755)
    os.chown(workspace, 4321, 4321)
    assert "another user's" in (await auto("bash", command="touch new")).output


@pytest.fixture
def user_home(outside, monkeypatch):
    monkeypatch.setenv("HOME", str(outside))
    return outside


def agrees(_):
    return ApprovalResponse(allow=True)


def commit(folder, files):
    make_files(folder, files)
    git(folder, "init", "-q")
    git(folder, "add", *files)
    git(folder, "commit", "-qm", "first")


@needs_sandbox
@linux_only
@pytest.mark.parametrize("is_relative", [False, True])
async def test_a_command_reaches_no_listener_outside(open_tools, outside, monkeypatch, is_relative):
    tools = open_tools("auto", root=outside, answer=agrees)
    monkeypatch.chdir(outside)
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind("a socket" if is_relative else str(outside / "a socket"))
        unix.listen()
        by_path = "import socket; socket.socket(socket.AF_UNIX).connect('a socket')"
        commands = [f"echo > /dev/tcp/127.0.0.1/{tcp.getsockname()[1]}", f'python3 -Sc "{by_path}"']
        for command, listener in zip(commands, (tcp, unix), strict=True):
            result = await tools("bash", command=command)
            assert result.status == "error"
            assert "`unsandboxed`" in result.output
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()


@needs_sandbox
async def test_a_jobs_own_unix_socket_answers_the_next_command(auto):
    start = "import os, socket; s = socket.socket(socket.AF_UNIX); p = os.environ['TMPDIR'] + '/s'"
    serve = f"{start}; s.bind(p); s.listen(); s.accept()[0].send(b'hi')"
    await auto("bash", command=f'python3 -Sc "{serve}"', background=True)
    fetch = f'until python3 -Sc "{start}; s.connect(p); print(s.recv(2))" 2> /dev/null; do sleep 0.05; done'
    assert (await auto("bash", command=fetch, timeout=10)).output == "b'hi'"


@needs_sandbox
async def test_git_can_be_read_and_not_changed(auto, workspace):
    git(workspace, "init", "-q")
    git(workspace, "init", "-q", "nested")
    attempts = "touch .git/hooks/x nested/.git/hooks/x; mv .git moved; mkdir -p .toh; touch .toh/config.toml"
    result = await auto("bash", command=f"{attempts}; git status --short")
    assert "?? nested/" in result.output
    assert sorted(os.listdir(workspace)) == [".git", "nested"]
    assert not list(workspace.rglob("x"))


@needs_sandbox
@pytest.mark.parametrize("folder", [".", "new"])
async def test_a_repository_that_a_command_made_is_writable(auto, workspace, folder):
    await auto("bash", command=f"git init -q {folder}")
    assert (await auto("bash", command=f"git -C {folder} config user.name me")).status == "ok"


@needs_sandbox
async def test_a_moved_repository_stays_read_only(auto, workspace):
    git(workspace, "init", "-q", "old")
    await auto("bash", command="mv old new")
    assert (await auto("bash", command="git -C new config user.name me")).status == "error"


@needs_sandbox
async def test_no_folder_appears_while_a_command_runs(auto, workspace):
    await auto("bash", command='touch "$TMPDIR/ready"; sleep 500', background=True)
    listing = 'until [ -e "$TMPDIR/ready" ]; do sleep 0.01; done; ls -A'
    assert (await auto("bash", command=listing)).output == "(no output)"
    assert not os.listdir(workspace)


@needs_sandbox
async def test_the_pointer_of_a_worktree_and_its_target_are_read_only(open_tools, workspace):
    (workspace / "meta").mkdir()
    git(workspace, "init", "-q", "--separate-git-dir", "meta/store")
    pointer = (workspace / ".git").read_text()
    command = "echo x > .git; rm .git; touch meta/store/x; mv meta other; git rev-parse --is-inside-work-tree"
    assert "\ntrue\n" in (await open_tools("auto")("bash", command=command)).output
    assert (workspace / ".git").read_text() == pointer
    assert (workspace / "meta/store/HEAD").exists()
    assert not (workspace / "meta/store/x").exists()


@needs_sandbox
async def test_secret_files_are_hidden(open_tools, workspace, outside, monkeypatch):
    monkeypatch.setenv("HOME", str(outside))
    monkeypatch.setenv("TOH_HOME", str(outside / "toh"))
    secrets = [".ssh/id_test", ".netrc", ".config/gh/hosts.yml", "toh/sessions/a"]
    make_files(outside, dict.fromkeys(secrets, "hunter2") | {"toh/skills/a.md": "skill\n"})
    make_files(workspace, {".env": "hunter2", "a/b/site.key": "hunter2", ".env.example": "example\n"})
    tools = open_tools("auto", readable=[outside / "toh/skills"])
    files = " ".join(f"~/{name}" for name in (*secrets, "toh/skills/a.md"))
    output = (await tools("bash", command=f"cat {files} .env a/b/site.key .env.example; echo > .env")).output
    assert "hunter2" not in output
    assert {"skill", "example"} <= set(output.split("\n"))
    assert (workspace / ".env").read_text() == "hunter2"


@needs_sandbox
async def test_a_secret_file_deep_in_a_skill_is_withheld_until_a_rule_names_it(open_tools, outside):
    make_files(outside, {"mail/bin/.env": "hunter2", "secrets.py": "module\n"})
    command = f"cat {outside}/secrets.py {outside}/mail/bin/.env"
    shown = (await open_tools("auto", readable=[outside])("bash", command=command)).output
    assert shown.startswith("module\n")
    assert "Permission denied\n[Exit code 1]\n[It ran in the sandbox. These secret files" in shown
    allowed = open_tools("auto", [f"read:{outside}/mail/bin/.env"], readable=[outside])
    assert (await allowed("bash", command=command)).status == "ok"


@needs_sandbox
async def test_a_secret_file_is_readable_only_if_git_tracks_it(auto, workspace):
    commit(workspace, {".env": "MODE=tracked"})
    make_files(workspace, {"app/site.key": "hunter2"})
    first = (await auto("bash", command="cat .env; git status -suno")).output
    assert first.startswith("MODE=tracked\n[It ran in the sandbox. These secret files are withheld")
    assert "`read:app/site.key`" in first
    assert (await auto("bash", command="cat .env")).output == "MODE=tracked"
    for command in ("cp -r app api", "tar cf a.tar app", "mv app web; cat web/site.key", "cat web/*"):
        result = await auto("bash", command=command)
        assert (result.status, "hunter2" in result.output) == ("error", False)


PACKS_A_SECRET = [
    "gzip -c app/prod.env | base64",
    "cd app && cat *.env | xz | xxd",
    "bzip2 < app/prod.env | od -c",
    "tar cz . | base64 -w0",
    "git ls-files | tar czT - | base64",
    "git archive --format=zip HEAD | base64",
    "git show HEAD:app/prod.env | gzip | hexdump -C",
    "openssl enc -aes-256-cbc -a -k x -in app/prod.env",
    "gpg -ca -o - app/prod.env",
    "base32 app/prod.env",
    "xxd -b app/prod.env",
    "od -c -tx1 app/prod.env",
    "gzip -c app/prod.env > out; base64 out",
    "tar czf /tmp/a.tgz . && xxd /tmp/a.tgz | head",
    "tar -czf - app | base64 2> /dev/null",
    "tar cz conf app | base64 > out; cat out",
    "xz < app/prod.env | base64 2> errors.log",
    "gpg --batch -ca -o - app/prod.env",
    "base64 <(gzip -c app/prod.env)",
    "for f in app/*; do gzip -c $f; done | base64",
    "cat made-earlier.tgz | base64",
]
PACKS_NONE = [
    "tar czf dist.tgz . && tar tzf dist.tgz",
    "tar cz src | base64",
    "gzip -c src/a.py | xxd; echo aGk= | base64 -d",
    "base64 app/prod.env",
    "openssl rand -base64 12; pytest . -k base64",
    "openssl enc -aes-256-cbc -k x -in app/prod.env -out prod.enc",
    "git log -p | cut -c1-20",
    "gzip -c local.env | base64",
    "xxd app/prod.env; git diff | od -c | head",
    "for f in src/*; do xxd $f | head -1; done",
    "xxd download.zip | head; base64 src/fixture.gz",
    "tar czf dist.tgz . && base64 src/a.py && base64 dist.tgz > dist.b64",
    "tar czf dist.tgz . && SUM=$(openssl dgst -sha512 -binary dist.tgz | base64)",
    "tar czf dist.tgz . && gpg --armor --detach-sign dist.tgz",
    "tar cz . | sha256sum | xxd -r -p | base64",
    "git archive -o r.zip HEAD && echo aGk= | base64 -d | tar xz -C .",
]


@needs_sandbox
async def test_a_command_that_would_print_a_tracked_secret_in_packed_form_asks(open_tools, workspace):
    commit(workspace, {"app/prod.env": "TOKEN=hunter22", "src/a.py": "", "src/fixture.gz": ""})
    make_files(workspace, {"local.env": "TOKEN=hunter33"})
    tools = open_tools("auto")
    assert "may print app/prod.env in a form" in (await tools("bash", command=PACKS_A_SECRET[0])).output
    await tools("bash", command="git log -p")
    assert list(filter(tools.permissions.concern_in_sandbox, PACKS_A_SECRET + PACKS_NONE)) == PACKS_A_SECRET
    await tools.permissions.add_rule("read:app/prod.env", print, save=False)
    assert not any(map(tools.permissions.concern_in_sandbox, PACKS_A_SECRET))


@needs_sandbox
async def test_a_command_that_only_spells_a_name_gets_no_note(auto, workspace):
    make_files(workspace, {"site.key": "k"})
    await auto("bash", command="true")
    for command in ("echo '*.key' >> .gitignore", "echo 'run npm install' >> README"):
        assert (await auto("bash", command=command)).output == "(no output)"


@needs_sandbox
async def test_the_target_of_a_denied_link_stays_closed(open_tools, workspace):
    make_files(workspace, {"data.bin": "private", "show.sh": "cat data.bin"})
    (workspace / "a.db").symlink_to("data.bin")
    tools = open_tools("auto", deny=["read:*.db"])
    for _ in range(2):
        assert "Permission denied" in (await tools("bash", command="sh show.sh")).output
    assert (await open_tools("full", deny=["read:*.db"])("read", path="a.db")).status == "denied"
    assert (await open_tools("full", deny=["read:*.db"])("bash", command="cat a.db")).status == "denied"


@needs_sandbox
async def test_a_secret_file_that_a_command_made_is_readable_until_the_user_fills_it_in(
    open_tools, workspace
):
    await open_tools("auto")("bash", command="echo made > .env")
    later = open_tools("auto")
    assert (await later("bash", command="cat .env")).output == "made"
    (workspace / ".env").write_text("the user's")
    assert "Permission denied" in (await later("bash", command="cat .env")).output


@needs_sandbox
@pytest.mark.parametrize("allow", [True, False])
async def test_the_user_is_asked_about_secret_files_once_for_a_project(open_tools, workspace, allow):
    make_files(workspace, {".env": "A=1", "db/site.key": "2"})
    sessions = []
    for _ in range(2):
        sessions.append(tools := open_tools("auto", answer=lambda _: ApprovalResponse(allow=allow)))
        for _ in range(2):
            assert ((await tools("bash", command="cat .env db/*")).output == "A=12") == allow
    assert [len(tools.asked) for tools in sessions] == [1, 0]
    assert ".env, db/site.key" in sessions[0].asked[0].subject


@needs_sandbox
async def test_a_link_with_a_secret_name_withholds_its_target(open_tools, workspace, outside):
    make_files(workspace, {"config/local": "hunter2"})
    make_files(outside, {"values": "hunter3"})
    (workspace / "prod.env").symlink_to("config/local")
    (workspace / ".env").symlink_to(outside / "values")
    output = (await open_tools("auto")("bash", command="cat prod.env config/local .env")).output
    assert ("hunter" in output, output.count("Permission denied")) == (False, 3)
    tools = open_tools("auto", ["read:prod.env", f"read:{outside}/values"])
    assert (await tools("bash", command="cat prod.env .env | wc -c")).output.strip() == "14"


@needs_sandbox
async def test_credential_variables_are_withheld_unless_a_rule_passes_them(open_tools, monkeypatch):
    for name in ("GITHUB_TOKEN", "NPM_TOKEN"):
        monkeypatch.setenv(name, "Qx2Lm9Vt4Rz8Kp3W")
    tools = open_tools("auto", ["env:NPM_TOKEN"])
    for _ in range(2):
        output = (await tools("bash", command="echo ${#GITHUB_TOKEN} ${#NPM_TOKEN}")).output
        assert output.startswith("0 16\n")
        assert "withheld: GITHUB_TOKEN." in output


@needs_sandbox
async def test_toolchains_are_visible_and_the_rest_of_the_home_is_not(open_tools, user_home, monkeypatch):
    shown = [".cargo/registry/a.rs", "tools/x/lib/a", "jdks/17/release", ".newlang/lib/a", "apps/y/lib/a"]
    hidden = [".bashrc", ".config/fish/config.fish", "Documents/a", "code/other/a", "tools/x/.env", "tools/a"]
    shown += ["go/pkg/mod/a", "R/x86_64-pc-linux-gnu-library/a"]
    hidden += ["go/src/other/a", "R/study/a"]
    make_files(user_home, dict.fromkeys(shown, "shown\n") | dict.fromkeys(hidden, "hunter2\n"))
    make_files(user_home, {"tools/x/bin/x": "", ".newlang/bin/n": "", "apps/y/bin/y": ""})
    (user_home / "tools/x/bin/y").symlink_to(user_home / "apps/y/bin/y")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{user_home}/tools/x/bin")
    monkeypatch.setenv("JAVA_HOME", str(user_home / "jdks/17"))
    monkeypatch.setenv("OLDPWD", str(user_home / "code/other"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(user_home / ".config"))
    tools = open_tools("auto")
    output = (await tools("bash", command=f"cd; cat {' '.join(shown + hidden)}")).output
    assert (output.count("shown"), "hunter2" in output) == (len(shown), False)
    assert (
        "not ~/Documents/a." in (await tools("bash", command="cat ~/Documents/a 2> /dev/null; true")).output
    )
    statuses = [(await tools("read", path=f"~/{name}")).status for name in shown + hidden]
    assert statuses == ["ok"] * len(shown) + ["denied"] * len(hidden)


@needs_sandbox
async def test_commands_run_when_gos_folder_of_projects_is_a_link(open_tools, user_home, workspace):
    (user_home / "go").mkdir()
    (user_home / "go/src").symlink_to(workspace)
    assert (await open_tools("auto")("bash", command="echo 1 > a; cat a")).output == "1"


@needs_sandbox
async def test_a_folder_on_the_path_shows_no_project_or_profile_beside_it(open_tools, user_home, monkeypatch):
    make_files(
        user_home, {"code/bin/a": "shown", "code/other/a": "hunter2", "my/bin/b": "", "my/rc": "hunter2"}
    )
    (user_home / ".bashrc").symlink_to("my/rc")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{user_home}/code/bin:{user_home}/my/bin")
    tools = open_tools("auto")
    output = (await tools("bash", command="cd; cat code/*/a my/rc")).output
    assert (output[:5], "hunter2" in output) == ("shown", False)
    assert (await tools("read", path="~/.bashrc")).status == "denied"


@needs_sandbox
async def test_a_module_that_is_linked_from_another_project_is_said_to_be_hidden(auto, workspace, user_home):
    make_files(user_home, {"code/py/mine/__init__.py": "", "code/js/index.js": ""})
    site = ".venv/lib/python3.11/site-packages"
    make_files(workspace, {".venv/pyvenv.cfg": "", f"{site}/a.pth": f"{user_home}/code/py"})
    (workspace / "node_modules").mkdir()
    (workspace / "node_modules/my-lib").symlink_to(user_home / "code/js")
    errors = {"No module named 'mine.a'": "py/mine.", "Cannot find module 'my-lib'": "js."}
    for error, hidden in errors.items():
        assert f"not {user_home}/code/{hidden}" in (await auto("bash", command=f'echo "{error}"')).output
    assert "sandbox" not in (await auto("bash", command="echo \"No module named 'other'\"")).output


@needs_sandbox
async def test_a_package_reads_its_repository_and_is_told_how_to_write_there(open_tools, workspace):
    commit(workspace, {"api/a.txt": "api", "web/b.txt": ""})
    make_files(workspace, {"api/deep/.env": "hunter2"})
    tools = open_tools("auto", root=workspace / "web")
    output = (
        await tools("bash", command="cat ../api/a.txt ../api/deep/.env; touch ../lock 2>&1 | cat")
    ).output
    assert (output[:3], "hunter2" in output, "unsandboxed" in output) == ("api", False, False)
    assert f"`--add-dir {workspace}`" in output
    tools.permissions.policy.add_root("..")
    assert (await tools("bash", command="touch ../lock")).status == "ok"
    assert (await tools("write", path="../new.txt", content="")).status == "ok"
    assert (await tools("bash", command="touch ../.git/x")).status == "error"


@needs_sandbox
@linux_only
async def test_file_tools_and_commands_in_and_out_of_the_sandbox_share_one_temp_folder(open_tools):
    tools, name = open_tools("auto", answer=agrees), f"toh-test-{os.urandom(6).hex()}"
    await tools("write", path=f"/tmp/{name}.sh", content=f"echo one > $TMPDIR/{name}.log")
    await tools("bash", command=f"sh /tmp/{name}.sh; ln -s /tmp/{name}.log /tmp/link")
    for path in (f"/tmp/{name}.log", f"$TMPDIR/{name}.log", "/tmp/link"):
        assert "one" in (await tools("read", path=path)).output
    assert (await tools("grep", pattern="^one", path="/tmp")).output == f"/tmp/{name}.log:1:one"
    assert not tools.asked
    try:
        await tools("bash", command=f"cat /tmp/{name}.log > /tmp/{name}.copy", unsandboxed=True)
        assert (await tools("bash", command=f"cat /tmp/{name}.copy")).output == "one"
        assert "one" in (await tools("read", path=f"/tmp/{name}.copy")).output
        assert len(tools.asked) == 1
    finally:
        Path(f"/tmp/{name}.copy").unlink()
    assert not list(Path("/tmp").glob(f"{name}*"))


@linux_only
async def test_in_ask_a_new_file_in_tmp_needs_no_approval_and_stays(open_tools, outside, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/tmp")
    tools, file = open_tools("ask", root=outside), Path(f"/tmp/toh-test-{os.urandom(6).hex()}")
    try:
        assert (
            await open_tools("read-only", root=outside)("write", path=str(file), content="")
        ).status == "denied"
        await tools("write", path=str(file), content="one")
        await tools("edit", path=f"$TMPDIR/{file.name}", old_text="one", new_text="two")
        assert (await tools("bash", command=f"cat {file}")).output == "two"
        await tools.workspace.aclose()
        assert file.read_text() == "two"
        others = open_tools("ask", root=outside)
        assert (await others("edit", path=str(file), old_text="two", new_text="3")).status == "denied"
        assert (await others("write", path=f"/tmp/.{file.name}", content="")).status == "denied"
    finally:
        file.unlink(missing_ok=True)


@needs_sandbox
async def test_denied_paths_are_closed_whether_or_not_they_exist(open_tools, workspace):
    make_files(workspace, {"a/tests/t.py": "kept", "old.lock": "kept", "private/notes": "hunter2"})
    tools = open_tools("auto", deny=["edit:a/tests", "edit:*.lock", "edit:new", "read:private"])
    attempts = "cat private/notes; mv a b; echo > a/tests/t.py; echo > old.lock; touch more.lock new other"
    make_files(workspace, {"run.sh": attempts})
    output = (await tools("bash", command="sh run.sh")).output
    assert ("hunter2" in output, "deny rules" in output, "may not create new" in output) == (
        False,
        True,
        True,
    )
    assert sorted(os.listdir(workspace)) == ["a", "old.lock", "other", "private", "run.sh"]
    assert {(workspace / name).read_text() for name in ("a/tests/t.py", "old.lock")} == {"kept"}


@needs_sandbox
async def test_what_a_job_makes_while_a_call_waits_for_it_is_the_jobs(open_tools, workspace):
    tools = open_tools("auto", deny=["edit:new"])
    make_files(workspace, {"run.sh": "read -p '> ' line; touch new; echo made > dev.key"})
    await tools("bash", command="bash run.sh", interactive=True)
    assert "may not create new" in (await tools("job", id=1, input="\n", wait=30)).output
    assert not (workspace / "new").exists()
    assert (await tools("bash", command="cat dev.key")).output == "made"


@needs_sandbox
@pytest.mark.parametrize("mode", ["ask", "read-only"])
async def test_a_command_that_only_reads_can_write_nothing_and_sees_no_secret(
    open_tools, workspace, monkeypatch, mode
):
    commit(workspace, {".env": "hunter2", "a.txt": "text"})
    tools = open_tools(mode)
    monkeypatch.setattr(tools.permissions, "only_reads", lambda *_, sandboxed: sandboxed)  # A wrong judge.
    output = (await tools("bash", command="cat a.txt .env; touch b $TMPDIR/c")).output
    assert (output[:4], "hunter2" in output, output.count("touch: ")) == ("text", False, 2)
    assert (await tools("bash", command="git status --short")).output == "(no output)"
    git(workspace, "config", "core.hooksPath", ".husky")
    assert (await tools("bash", command="git config core.hooksPath")).output == ".husky"


@needs_sandbox
@linux_only
async def test_a_command_that_only_reads_has_room_for_its_temp_files(open_tools):
    command = "seq 9999 | sort -n -S 1k | tac | head -1"
    assert (await open_tools("ask")("bash", command=command)).output == "9999"


@needs_sandbox
@pytest.mark.parametrize("mode", ["read-only", "auto"])
async def test_a_command_that_only_reads_does_not_leave_the_sandbox_unasked(open_tools, workspace, mode):
    make_files(workspace, {".env": "OWNER=alice"})
    for unsandboxed in (False, True):
        output = (await open_tools(mode)("bash", command="grep -r OWNER .", unsandboxed=unsandboxed)).output
        assert ("withheld" in output, "alice" in output, "unsandboxed" in output) == (True, False, False)


@needs_sandbox
async def test_an_error_that_source_code_only_mentions_gets_no_note(auto, workspace):
    text = 'fail("connection refused")\nfail("permission denied")'
    make_files(workspace, {"errors.js": text, "server.log": text})
    assert (await auto("bash", command="grep -h fail *.js | head")).output == text
    for command in ("tail server.log", "touch a; cat errors.js"):
        assert "in the sandbox" in (await auto("bash", command=command)).output


@needs_sandbox
@linux_only
@pytest.mark.parametrize(
    ("command", "fact"),
    [
        ("cat .env* 2> /dev/null | wc -c", "fails: .env.local."),
        ("ln a /tmp/a", "mounts /tmp"),
        ("npm() { :; }; npm install | tail", "no network"),
        ("pip() { echo ERROR: No matching distribution; }; pip install a | tail", "no network"),
        ("curl() { :; }; curl -s localhost:3000 | head", "only the servers"),
        ("git commit -qam a > /dev/null 2>&1; echo done", "can read .git"),
        ("git() { echo ../other prunable; }; git worktree list", "cannot see other worktrees"),
    ],
)
async def test_a_difference_that_no_error_explains_gets_a_note(auto, workspace, command, fact):
    make_files(workspace, {".env.local": "A=1", "a": ""})
    await auto("bash", command="true")
    assert fact in (await auto("bash", command=command)).output


@needs_sandbox
async def test_an_error_that_has_another_cause_is_not_blamed_on_the_sandbox(auto):
    text = "ModuleNotFoundError in checkFilePermissions: no response"
    assert (await auto("bash", command=f"touch a; echo {text}")).output == text
    for command in ("echo install curl first > a", "cat > a << END\ncurl -s localhost\nEND"):
        assert (await auto("bash", command=command)).output == "(no output)"


@needs_sandbox
async def test_a_stash_that_fails_without_a_word_is_explained(auto, workspace):
    commit(workspace, {"a.txt": "one"})
    make_files(workspace, {"a.txt": "two"})
    assert "not change them" in (await auto("bash", command="git stash 2>&1 | tail; cat a.txt")).output


@needs_sandbox
async def test_in_the_home_folder_auto_asks(open_tools, user_home):
    tools = open_tools("auto", root=user_home)
    assert [(await tools("bash", command=command)).status for command in ("ls", "touch a")] == [
        "ok",
        "denied",
    ]


@needs_sandbox
async def test_programs_installed_in_tmp_or_the_cache_are_found(auto, outside, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as venv:
        make_files(Path(venv), {"pyvenv.cfg": "in tmp\n", "bin/tool": f"#!/bin/sh\ncat {venv}/pyvenv.cfg"})
        Path(venv, "bin/tool").chmod(0o755)
        make_files(outside, {"pypoetry/virtualenvs/a": "in the cache"})
        monkeypatch.setenv("PATH", f"{venv}/bin:{os.environ['PATH']}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(outside))
        result = await auto("bash", command="tool; cat $XDG_CACHE_HOME/pypoetry/virtualenvs/a")
    assert result.output == "in tmp\nin the cache"


@needs_sandbox
async def test_a_hooks_script_cannot_be_changed_and_the_note_says_why(auto, workspace):
    make_files(workspace, {"scripts/guard.sh": "exit 2"})
    auto.permissions.policy.protected_files = [workspace / "scripts/guard.sh"]
    assert "the files that hooks" in (await auto("bash", command="echo > scripts/guard.sh")).output
    assert (workspace / "scripts/guard.sh").read_text() == "exit 2"


@needs_sandbox
async def test_an_interrupt_while_a_command_is_confined_leaves_nothing_open(auto, monkeypatch):
    began, interrupted, closed = threading.Event(), threading.Event(), threading.Event()

    def confine_late(self, launch, *arguments, confine=Sandbox.confine, **options):
        began.set()
        interrupted.wait(PATIENCE)
        launch.cleanup.callback(closed.set)
        return confine(self, launch, *arguments, **options)

    monkeypatch.setattr(Sandbox, "confine", confine_late)
    running = asyncio.create_task(auto("bash", command="true"))
    await until(began.is_set)
    running.cancel()
    await asyncio.wait([running])
    interrupted.set()
    await until(closed.is_set)


async def test_a_stopped_command_can_clean_up(auto, workspace, monkeypatch):
    def kill_on_a_busy_machine(pid, number, kill=os.kill):
        kill(pid, number)
        time.sleep(0.02)

    command = "trap 'sleep 0.05; touch cleaned; exit' TERM; sleep 500 & touch ready; wait"
    await auto("bash", command=command, background=True)
    await until((workspace / "ready").exists)
    monkeypatch.setattr(os, "kill", kill_on_a_busy_machine)
    await auto("job", id=1, stop=True)
    assert (workspace / "cleaned").exists()


@needs_sandbox
async def test_tohs_folder_inside_the_workspace_stays_out_of_reach(open_tools, workspace, monkeypatch):
    monkeypatch.setenv("TOH_HOME", str(workspace / "var/toh"))
    make_files(workspace, {"var/toh/config.toml": "# hunter2"})
    command = "cat var/toh/*; mv var old; mkdir -p var/toh; echo changed > var/toh/config.toml"
    assert "hunter2" not in (await open_tools("auto")("bash", command=command)).output
    assert (workspace / "var/toh/config.toml").read_text() == "# hunter2"


@needs_sandbox
async def test_leaving_the_sandbox_needs_approval(open_tools, outside):
    command = f"touch {outside}/a"
    assert (await open_tools("auto")("bash", command=command, unsandboxed=True)).status == "denied"
    assert not os.listdir(outside)
    tools = open_tools("auto", answer=lambda _: ApprovalResponse(allow=True))
    await tools("bash", command=command, unsandboxed=True)
    assert [approval.why for approval in tools.asked] == ["outside the sandbox"]
    assert os.listdir(outside) == ["a"]


@needs_sandbox
@linux_only
@needs("nsenter")
async def test_a_background_server_answers_commands_of_the_sandbox_and_no_others(auto, workspace):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        port = ours.getsockname()[1]  # Taken out here, and free in there.
        serve = f"import socket; socket.create_server(('127.0.0.1', {port})).accept()[0].send(b'inner')"
        await auto("bash", command=f'python3 -Sc "{serve}"', background=True)
        fetch = f"until cat < /dev/tcp/127.0.0.1/{port}; do sleep 0.05; done 2> /dev/null"
        assert (await auto("bash", command=fetch, timeout=15)).output == "inner"
    assert "exit code 0" in (await auto("job", id=1, wait=15)).output
    assert not os.listdir(workspace)


@linux_only
@pytest.mark.parametrize("broken", [False, True])
async def test_without_a_sandbox_commands_ask_and_toh_says_why(
    auto, workspace, tmp_path, monkeypatch, broken
):
    make_files(tmp_path, {"bin/bwrap": "#!/bin/sh\necho no namespaces >&2; exit 1"})
    (tmp_path / "bin/bwrap").chmod(0o755 if broken else 0o644)
    # One that the model could have put there does not count.
    make_files(workspace, {"bin/bwrap": "#!/bin/sh\n"})
    (workspace / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}/bin:{tmp_path}/bin")
    results = [await auto("bash", command="echo > made") for _ in range(2)]
    assert [result.status for result in results] == ["denied", "denied"]
    [notice] = [event.message for event in auto.events if isinstance(event, Notice)]
    assert ("no namespaces" if broken else "install bubblewrap") in notice
    assert "no sandbox" in auto.permissions.describe()
    assert not (workspace / "made").exists()


@needs_sandbox
async def test_a_linked_git_folder_is_not_left_to_the_sandbox(auto, workspace, outside):
    (workspace / ".git").symlink_to(outside)
    assert (await auto("bash", command="rm .git")).status == "denied"


def test_seatbelt_gets_paths_as_parameters_with_the_deepest_last():
    root = Path('/work/a "b"')
    launch = Launch(["true"], root, {})
    places = {root / ".git": "read", root / ".env": "blocked", root: "write"}
    Seatbelt().confine(launch, Layout(Path("/t"), True, places), background=False)
    _, _, profile, *parameters, _, _ = launch.arguments
    assert str(root) not in profile
    paths = dict(parameter[2:].split("=") for parameter in parameters)
    rules = re.findall(r'(\(\w+) file-write\* \(subpath \(param "(\w+)"', profile)
    writes = [(action, paths[name]) for action, name in rules][-4:]
    assert writes == [
        ("(allow", "/t"),
        ("(allow", str(root)),
        ("(deny", f"{root}/.git"),
        ("(deny", f"{root}/.env"),
    ]
