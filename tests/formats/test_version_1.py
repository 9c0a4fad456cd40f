"""What the first release stored must open, whole, in every later one. The samples are never edited."""

import base64
import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
from support.accounts import ISSUED_ID, Vendor, expire, signed_in
from support.agent import collect, turn
from support.chat import call, calls, results, says
from support.program import needs
from support.server import refusal
from support.streams import responses
from support.tools import git, make_files
from support.trust import asks

from toh_cli.agent.agent import Agent
from toh_cli.config.commands import is_model_trusted
from toh_cli.config.project import saved_chat_mode, settings_for
from toh_cli.config.resources import Resources
from toh_cli.config.settings import load_settings
from toh_cli.core.project import Project
from toh_cli.providers.auth import request_headers
from toh_cli.providers.resolve import resolve_route
from toh_cli.sessions import store
from toh_cli.sessions.worktree import Worktree
from toh_cli.tools.permissions.paths import PathPolicy
from toh_cli.tools.permissions.rules import saved_rules
from toh_cli.tools.sandbox.confinement import SecretAccess
from toh_cli.transports.images.uploads import UploadIndex
from toh_cli.tui.drafts import History

SAMPLES = Path(__file__).with_name("v1")
SAMPLE_FOLDER = Path("/tmp/project")
# Where the samples that have a folder of their own in v1 were made.
OWN_SAMPLE_FOLDER = "/home/user/project"


@pytest.fixture
def stored(home):
    shutil.copytree(SAMPLES / "home", home, dirs_exist_ok=True)


def name_for(path):
    """How version 1 names what it keeps about a path."""
    return hashlib.sha256(path.encode()).hexdigest()[:16]


@pytest.fixture
def unpack(home, workspace, server):
    """Copies a sample as if it had been made in the test's folder, against the test's server."""

    def copy(sample):
        for part, target in {"home": home, "project": workspace}.items():
            source = SAMPLES / sample / part
            for file in filter(Path.is_file, source.rglob("*")):
                name, data = str(file.relative_to(source)), file.read_bytes()
                for tail in ("", "/.toh/config.toml"):
                    name = name.replace(name_for(OWN_SAMPLE_FOLDER + tail), name_for(f"{workspace}{tail}"))
                if file.suffix in (".json", ".jsonl", ".toml"):
                    data = data.replace(OWN_SAMPLE_FOLDER.encode(), bytes(workspace))
                    data = re.sub(rb"http://127\.0\.0\.1:\d+", server.url.encode(), data)
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (target / name).write_bytes(data)
                (target / name).chmod(0o644)

    return copy


@pytest.fixture
def checkpoints(unpack, home):
    """Three turns: one that was killed, one that stands and one that was undone."""
    unpack("checkpoints")
    [folder] = home.glob("checkpoints/v1/*")
    (folder / "refs").mkdir()  # It was empty, and git keeps no empty folder.


@pytest.fixture
def vendor(unpack, server, os_keyring):
    """A ChatGPT sign-in whose tokens are in the keyring, and whose last renewal failed."""
    unpack("sign-in")
    os_keyring.passwords |= json.loads((SAMPLES / "sign-in/keyring.json").read_text())["toh"]
    return Vendor(server)


def texts(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*.txt")}


def test_settings_open(stored):
    settings = load_settings()
    route = resolve_route(settings, "work", "coder")
    assert (settings.model, settings.mode, settings.chat.mouse) == ("work/coder", "auto", False)
    assert (route.model.context_window, route.model.price.output, route.retry.mode) == (262144, 2, "always")
    assert settings.mcp["tracker"].command == "tracker-mcp"


@pytest.mark.parametrize(
    ("row", "secret"), [("work", "sample-key-of-work"), ("chatgpt", "sample-access-token")]
)
async def test_a_key_and_a_sign_in_open(stored, client, row, secret):
    headers = await request_headers(client, resolve_route(load_settings(), row, "coder"))
    assert headers["authorization"] == f"Bearer {secret}"


async def test_a_session_goes_on_with_its_summary_image_reasoning_and_search(stored, server, workspace):
    server.respond = lambda request: refusal(404, "no") if request.path == "/files" else responses("ok")
    [info] = store.list_sessions()
    session = store.open_session(info.id, Path.cwd())
    assert (info.title, session.log.damaged, len([*session.history()])) == ("A sample", 0, 6)
    async with Agent(no_tools=True, session=session) as agent:
        assert (await collect(agent, agent.run("go on"))).reason is None
    request = server.posts[-1]
    assert request.json["reasoning"] == {"effort": "low"}
    kept = ("The first prompt", "The summary.", "data:image/png", "A thought.", "web_search_call", "Edited.")
    assert [text for text in kept if text.encode() not in request.body] == []
    assert b"A mistake" not in request.body


def test_the_upload_index_remembered_rules_and_prompt_history_open(stored):
    assert UploadIndex("sample").usable(margin=0)["variant"].file_id == "file-api-1"
    assert saved_rules(SAMPLE_FOLDER) == ["bash:pytest *"]
    assert History(SAMPLE_FOLDER).prompts == ["An earlier prompt"]


def test_a_recording_replays(cli, workspace):
    result = cli("--mode", "full", "--replay", SAMPLES / "recording.jsonl", "Write hello.txt", "--json").json
    assert (result["text"], (workspace / "hello.txt").read_text()) == ("Written.", "hello\n")


@needs("git")
def test_checkpoints_redo_and_undo(cli, checkpoints, workspace):
    cli("redo", "--yes")
    assert texts(workspace) == {"a.txt": "three\n", "half.txt": "half\n", "sub/new.txt": "new\n"}
    cli("undo", "--yes")
    cli("undo", "--yes")
    assert texts(workspace) == {"a.txt": "one\n", "half.txt": "half\n", "private.txt": "private\n"}
    assert (workspace / "private.txt").stat().st_mode & 0o777 == 0o600


@needs("git")
def test_the_checkpoint_of_a_killed_turn_is_undone_by_force(cli, checkpoints, workspace):
    cli("undo", "--yes")
    assert "killed during the turn" in cli("undo", "--yes", status=2).err
    cli("undo", "--yes", "--force")
    assert texts(workspace) == {"a.txt": "one\n", "private.txt": "private\n"}


async def test_an_undo_note_reaches_the_model(checkpoints, server):
    server.play(says("ok"))
    await turn(resume=True)
    assert b"undid the changes that your turn for 'The undone turn' made" in server.posts[-1].body


def test_a_trusted_project_stays_trusted_until_it_changes(unpack, workspace):
    unpack("trust")
    settings, notices = settings_for(workspace)
    assert (settings.mode, list(settings.allow), notices) == ("auto", ["bash:make *"], [])
    (workspace / ".toh/agents/reviewer.md").unlink()
    assert settings_for(workspace)[0].mode == "ask"


def test_a_trusted_server_keeps_running_a_script_that_its_record_does_not_name(unpack, workspace):
    unpack("server-trust")
    settings, notices = settings_for(workspace)
    assert (list(settings.mcp), notices, asks(workspace)) == (["local"], [], [])


async def test_a_file_stays_known_after_a_formatter(unpack, server, workspace):
    unpack("formatted")
    server.play(calls(call("write", id="c2", path="a.txt", content="replaced")), says("ok"))
    await turn(resume=True)
    assert (workspace / "a.txt").read_text() == "replaced"


def test_trust_that_predates_command_models_stands_while_such_a_model_waits(unpack, workspace):
    unpack("trust")
    make_files(workspace, {".toh/commands/review.md": "---\nmodel: far/coder\n---\nReview it."})
    assert settings_for(workspace)[0].mode == "auto"
    assert not is_model_trusted(Resources(workspace, True).commands["review"], workspace)
    assert asks(workspace) == [
        "let the command /review send your prompts and code to far/coder",
    ]


def test_the_answer_to_the_offer_of_auto_stands(unpack, workspace):
    unpack("chat-modes")
    assert saved_chat_mode(workspace) == "auto"


def test_a_renamed_repository_is_recognised(home, workspace):
    make_files(workspace, {".git/HEAD": "", ".git/description": ""})
    status = (workspace / ".git/description").stat()
    [sample] = (SAMPLES / "projects/home/projects").iterdir()
    make_files(home, {f"projects/{status.st_ino}-{status.st_ctime_ns}.json": sample.read_bytes()})
    assert Project.of(workspace).former_folders == (Path("/home/user/renamed"), Path(OWN_SAMPLE_FOLDER))


async def test_a_session_keeps_what_was_withheld_and_what_was_read(unpack, server, workspace):
    unpack("withheld")
    server.play(calls(call("write", id="c3", path="a.txt", content="replaced")), says("ok"))
    await turn(resume=True)
    kept, withheld = results(server.posts[0])
    assert "The known text" in kept
    assert withheld == "The call ran, but the provider's content filter refused its output."
    assert (workspace / "a.txt").read_text() == "replaced"


def test_a_session_keeps_its_branches(unpack):
    unpack("branches")
    turns = store.read_session(store.find_session("e0f1287800c9")).tree()
    assert [turn.prompt for turn in (turns.current, *turns.other_branches())] == ["Second", "Other"]


@needs("git")
def test_a_worktree_that_a_kill_left_half_made_is_made_again(home, workspace):
    for command in ("init", "commit --allow-empty -m Start"):
        git(workspace, *command.split())
    folder = home / "worktrees" / f"{workspace.name}-{name_for(str(workspace))[:8]}"
    shutil.copytree(SAMPLES / "worktrees", folder, copy_function=shutil.copyfile)
    worktree = Worktree.open(workspace, "fix/login")
    assert (worktree.path, [file.name for file in worktree.path.iterdir()]) == (
        folder / "fix+login",
        [".git"],
    )
    worktree.close()


async def test_a_session_keeps_what_its_endpoint_refused(unpack, server):
    unpack("refusal")
    server.play(says("ok"))
    await turn(resume=True)
    assert (server.posts[0].json["max_tokens"], "stream_options" in server.posts[0].json) == (900, False)


async def test_the_installation_keeps_its_id(unpack, server):
    unpack("withheld")
    server.play(says("ok"))
    await turn()
    stored_id = (SAMPLES / "withheld/home/installation-id").read_text().strip()
    assert server.posts[0].headers["x-theopen-harness-user-id"] == stored_id


def test_a_json_export_keeps_its_fields(cli, unpack, workspace):
    unpack("withheld")
    earlier = json.loads((SAMPLES / "withheld/export.json").read_text()) | {"folder": str(workspace)}
    exported = cli("sessions", "export", earlier["id"], "--json").json
    assert {field: exported[field] for field in earlier} == earlier


async def test_a_scaled_image_is_sent_from_the_cache_and_a_refused_one_stays_out(unpack, server, home):
    unpack("images")
    shutil.rmtree(home / "images")  # So that neither can be scaled afresh.
    [accepted] = [file for file in home.glob("cache/images/*/*.*") if not any(file.parent.glob("refused-*"))]
    server.play(says("ok"))
    await turn(resume=True)
    assert re.findall(rb'base64,([^"]+)', server.posts[-1].body) == [base64.b64encode(accepted.read_bytes())]


def test_a_refreshed_catalog_opens(unpack):
    unpack("catalog")  # It is dated 2100, so that no bundled catalog is newer.
    route = resolve_route(load_settings(), "sample", "coder")
    model = route.model
    assert (route.base_url, route.api) == ("https://llm.example.com/v1", "chat_completions")
    assert (model.context_window, model.images, model.thinking_levels) == (262144, True, ("low", "high"))
    assert (model.price.output, [(size, price.output) for size, price in model.price.tiers]) == (
        2,
        [(200_000, 4)],
    )


def test_exported_providers_are_imported(cli):
    cli("providers", "import", str(SAMPLES / "providers.json"), "--yes")
    route = resolve_route(load_settings(), "work", "coder")
    assert (route.api, route.model.context_window, route.model.price.output) == ("responses", 64000, 1.2)


def test_a_discovered_model_list_opens(vendor):
    model = resolve_route(load_settings(), "chatgpt", "gpt-6.1-sol").model
    assert (model.context_window, model.thinking_levels) == (272000, ("low", "high"))
    assert resolve_route(load_settings(), "chatgpt", "gpt-next").model.images


async def test_a_sign_in_in_the_keyring_is_renewed(vendor, client):
    vendor.refresh, vendor.tokens = "refresh-token-0001", {"access_token": "renewed-access-token"}
    expire()
    headers = await request_headers(client, resolve_route(load_settings(), "chatgpt", "gpt-next"))
    assert headers["authorization"] == "Bearer renewed-access-token"


async def test_the_chatgpt_registration_and_host_id_are_used_again(vendor, client):
    await signed_in(client)
    host_id = (SAMPLES / "sign-in/home/sign-in/host-id").read_text().strip()
    assert (vendor.asked["client_id"], vendor.asked["ext_agent_host_id"]) == (
        ISSUED_ID,
        f"urn:uuid:{host_id}",
    )


def test_what_the_sandbox_knows_of_secret_files_opens(unpack, workspace):
    unpack("sandbox")
    access, file = SecretAccess(PathPolicy(workspace)), workspace / ".env"
    assert access.was_asked
    assert access.made({file: (1835021, 1798899000000000000, 5)}) == {file}
