import base64
import json
import os
import random
import re
import shutil
import time

import pytest
from support.agent import new_agent
from support.chat import call, calls, says
from support.tools import add_worktree, git, make_files
from support.waiting import PATIENCE

from toh_cli.core.events import ApprovalResponse, ToolCallProgress
from toh_cli.core.secret_patterns import is_credential_variable
from toh_cli.core.secrets import MASK

SECRET = "Qm7Zx2Lw9Vt4Rz8Kp3Wn6Hd5"
OTHER = "b4f09a7c31de52a8c6e1d07f"
PHRASE = "purple monkey dishwasher"
BODY = base64.b64encode(random.Random(1).randbytes(203)).decode()
KEY_LINES = [BODY[start : start + 64] for start in range(0, len(BODY), 64)]
PEM = "\n".join(["-----BEGIN RSA PRIVATE KEY-----", *KEY_LINES, "-----END RSA PRIVATE KEY-----", ""])


async def output(tools, command):
    return (await tools("bash", command=command)).output


def commit(folder, files):
    make_files(folder, files)
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "change")


SAVED = [
    (".env", f"ANYTHING={SECRET}", SECRET),
    (".env", "\ufeffDB_PASSWORD=hunter22\r\nPORT=1\r\n", "hunter22"),
    (".env", "DB_PASSWORD=hunter22\r\n".encode("utf-16"), "hunter22"),
    (".env", f'export SMTP_PASS="{PHRASE}" # the old one', PHRASE),
    (".env", "DB_PASSWORD\xa0=\xa0hunter22", "hunter22"),
    *(
        (".env", "".join(f"TOKEN={n}x{OTHER}\n" for n in range(120)) + f"PASSWORD={value}", value)
        for value in ("hunt3r", "pässwörd-1234")
    ),
    (".env", "DB_PASSWORD = 'p@ss #w0rd'", "p@ss #w0rd"),
    (".env", "DB_PASSWORD=hunter22 # rotate it", "hunter22"),
    (".env", "export A=1 PGPASSWORD=hunter22 B=2", "hunter22"),
    (".env", 'DB_PASSWORD="a\\"b\\$c9x"', 'a"b$c9x'),
    (".env", "DB_PASSWORD=$ecret99!", "$ecret99!"),
    (".env", "PASSWORD_OF_ADMIN=hunter22", "hunter22"),
    (".env", "TOKEN=super-secret-token-value", "super-secret-token-value"),
    (".env", "TOKEN=${TOKEN:-hunter22}", "hunter22"),
    ("credentials.toml", '[passwords]\nalice = "hunter22"', "hunter22"),
    ("credentials.json", '{"tokens": {"alice": "hunter22"}}', "hunter22"),
    (".env", f"STORAGE_KEY={SECRET}\nDB_USER={SECRET}", SECRET),
    (".env", "ADMIN=Tr0ub4dor&3", "Tr0ub4dor&3"),
    (".env", f"# OLD_TOKEN=hunter22\n# was {SECRET}", SECRET),
    (".env", f'SECRET="first-l1ne\n{PHRASE}"\nA=1', PHRASE),
    (".env", "DATABASE_URL=postgres://app:h%40nter22@db/app", "h@nter22"),
    (".env", 'DB="Server=db;Password=hunter22;Port=1"', "hunter22"),
    (".env", f"HOOK_URL=https://example.org/{OTHER}?a=1", OTHER),
    (".env", f"SENTRY_DSN=https://{OTHER}@sentry.invalid/1", OTHER),
    (".env", "API_KEY=0b9c1a52-7e1d-4c1b-9a55-123412341234", "0b9c1a52-7e1d-4c1b-9a55-123412341234"),
    (".env", f"AWS_SECRET_ACCESS_KEY=/{SECRET}/x", f"/{SECRET}/x"),
    (".env", f"KEY={json.dumps(PEM)}", KEY_LINES[-1]),
    ("a/credentials.toml", f'[db]\npassword = """\n{PHRASE}"""', PHRASE),
    ("credentials.toml", 'api_keys = [\n  "hunter22",\n  "hunter33",\n]', "hunter33"),
    ("credentials.toml", 'db = { user = "me", password = "hunter22" }', "hunter22"),
    ("credentials.json", '{"a":{"clientSecret":"hunter22\\u00e9"},"b":1}', "hunter22é"),
    ("credentials.json", json.dumps({"private_key": PEM}), KEY_LINES[1]),
    (".kube/config", "users:\n- user:\n    password: hunter22\n", "hunter22"),
    (".kube/config", f"token: >-\n  {PHRASE}\nname: a", PHRASE),
    (".kube/config", "passwords:\n  - hunter22\n", "hunter22"),
    ("a.env", f"password = <<EOT\n{PHRASE}\nEOT\n", PHRASE),
    (".netrc", "machine a.invalid login me password hunter22", "hunter22"),
    (".npmrc", "//registry.invalid/:_authToken=hunter22", "hunter22"),
    (".pgpass", "db:5432:*:me:hunter22", "hunter22"),
    (".git-credentials", "https://me:hunter22@a.invalid", "hunter22"),
    (".envs/.production/.django", "DJANGO_SECRET_KEY=hunter22", "hunter22"),
    (".vault-token", "hunter22\n", "hunter22"),
    ("tls.key", PEM.replace("\n", "\r\n"), KEY_LINES[2]),
]


@pytest.mark.parametrize(("name", "content", "value"), SAVED, ids=range(len(SAVED)))
async def test_a_value_of_a_secret_file_is_masked_wherever_it_turns_up(
    tools, workspace, name, content, value
):
    make_files(workspace, {name: content, "app.log": f"got {value} there"})
    assert (await tools("read", path="app.log")).output.startswith(f"1|got {MASK} there\n")


SETTINGS = """\
POSTGRES_PASSWORD=postgres
SECRET_KEY=changethis
ADMIN_PASSWORD=password123
REDIS_PASSWORD=sunshine
API_TOKEN=your-token-here
AUTH_TOKEN=${OTHER_TOKEN}
NODE_ENV=development
PORT=54321
API_URL=https://api.example.com/v1/users
DATABASE_URL=postgres://postgres:postgres@localhost:5432/app
TLS_KEY=./certs/server.key
TOKEN_EXPIRE_MINUTES=11520
AUTH_DRIVER=session
TOKEN_ENCODING=cl100k_base
JWT_EXPIRES_IN=86400s
MAX_TOKENS=100000
MODEL=claude-3-5-sonnet-20241022
OAuth2ClientIdV2Name=app
MYSQL_USER=web2py
MYSQL_PASSWORD=web2py
STRIPE_SECRET_KEY=stripe_secret_key
SONAR_PROJECT_KEY=backend-service-v2
PASSWORD_HASHER=argon2id
COLOR=#ff00aa88
"""
SOURCE = (
    SETTINGS.replace("REDIS_PASSWORD=", "weather: ").replace("ADMIN_PASSWORD=", "try ")
    + """\
password = request.form["password"]
login("admin", "password123")
https://user:password@host https://user:${PASSWORD}@host f"https://{user}:{password}@host" ssh://git@host:22/a
http://localhost:5173/@vite/client http://localhost:${port}/@fs/a https://a.org/?token=abc&password=%s
ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx sk-your-api-key-goes-here AKIAIOSFODNN7EXAMPLE
task-0123456789abcdef0123456789 sk-learn-is-a-library-for-python Authorization: Bearer YOUR_ACCESS_TOKEN_HERE
Authorization: Basic dXNlcm5hbWU6cGFzc3dvcmQ= Authorization: Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==
if line.startswith("-----BEGIN RSA PRIVATE KEY-----"):
    return parsePrivateKeyFromTheGivenPemBlock(line)
"""
    + PEM.replace("RSA PRIVATE KEY", "CERTIFICATE")
)


async def test_ordinary_words_and_source_stay_as_they_are(tools, workspace, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "password")
    make_files(
        workspace, {".env": SETTINGS, "ca.pem": SOURCE[SOURCE.index("-----BEGIN CERT") :], "a": SOURCE}
    )
    assert await output(tools, "cat a") == SOURCE.rstrip()


async def test_a_plain_word_is_masked_only_after_its_name(tools, workspace):
    make_files(workspace, {".env": SETTINGS})
    assert await output(tools, "cat .env") == re.sub("sunshine|password123", MASK, SETTINGS).rstrip()


@pytest.mark.parametrize(
    "text",
    [
        *(f"a {prefix}{{}} b" for prefix in ("https://me:", "redis://:", "https://")),
        "jdbc:mysql://db/a?user=me&password={}&b=1",
        "extraheader = AUTHORIZATION: basic {}",
    ],
)
async def test_a_password_in_a_url_or_header_is_masked(tools, text):
    text = text.replace("} b", "}@host/a")
    assert await output(tools, f"echo '{text.format(SECRET)}'") == text.format(MASK)


async def test_well_known_tokens_are_masked(tools):
    prefixes = ("ghp_", "github_pat_", "glpat-", "sk-ant-api03-", "sk_live_", "xoxb-12-", "npm_", "hf_")
    tokens = [prefix + SECRET + OTHER[:12] for prefix in prefixes]
    tokens += ["AKIA" + SECRET[:16].upper(), f"AIza{SECRET}{OTHER[:11]}", f"eyJ{SECRET}.eyJ{OTHER}.{SECRET}"]
    assert (await output(tools, f"echo {' '.join(tokens)}")).split() == [MASK] * len(tokens)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        *((name, "hunter22", True) for name in ("GITHUB_TOKEN", "PGPASSWORD", "MYSQL_PWD", "npm__authToken")),
        *((name, "a.b", False) for name in ("SSH_AUTH_SOCK", "GIT_CONFIG_KEY_0", "TOKENIZERS_PARALLELISM")),
        ("DATABASE_URL", "postgres://me:hunter22@db", True),
        ("DATABASE_URL", "postgres://postgres:postgres@db", False),
        ("ANYTHING", f"ghp_{SECRET}{OTHER[:12]}", True),
        ("TEAMS_WEBHOOK_URL", f"https://a.invalid/{SECRET}", True),
        ("WEBHOOK_URL", "https://a.invalid/hooks", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/a.json", False),
        ("PWD", "/tmp/x7Qm2Lw9Vt4Rz8Kp", False),
        ("DB", "Server=db;Password=hunter22", True),
        ("AUTH_DRIVER", "session", False),
        ("USE_AUTH", "true", False),
        *((name, SECRET, True) for name in ("BW_SESSION", "OP_SESSION_me", "STRIPE_SK", "VAULT_SECRET_ID")),
        *((name, SECRET, False) for name in ("VITE_APP_ID", "NEXT_PUBLIC_SITE")),
        ("CI_BRANCH", "feature/PROJ-1234-AddOAuth2Login", False),
        ("CI_BRANCH", "fix/Utf8ToUtf16Base64Decoder", False),
        ("CONTRACT_ADDRESS", "0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48", False),
        ("PATH", "/opt/valkey:/nix/store/8a9fz0v3kq1hw5m2c7d4xyb6g0ln1rps-bash/bin", False),
        ("RELEASE", "68adb40d37425f6f8668ec7e5a054500d045e43e", False),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"x-api-key={SECRET}", True),
        ("MAVEN_OPTS", "-Dcache.key=the-main-branch-build", False),
    ],
)
def test_a_variable_is_judged_by_its_name_and_value(name, value, expected):
    assert is_credential_variable(name, value) == expected


async def test_a_variable_is_masked_in_results_live_output_and_jobs(tools, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", SECRET)
    assert await output(tools, "echo $DEPLOY_TOKEN; sleep 0.15") == MASK
    assert [event.text for event in tools.events if isinstance(event, ToolCallProgress)] == [f"{MASK}\n"]
    monkeypatch.setattr("toh_cli.tools.bash._STARTUP_SECONDS", PATIENCE)
    assert (await tools("bash", command="echo $DEPLOY_TOKEN", background=True)).output.startswith(MASK)


async def test_a_file_that_appears_changes_or_goes_is_followed(tools, workspace):
    await output(tools, "true")
    make_files(workspace, {"new/deep/.env": f"A={SECRET}", "show.sh": "cat new/*/.env"})
    assert await output(tools, "sh show.sh; rm new/*/.env") == f"A={MASK}"
    make_files(workspace, {"show.sh": f"echo B={OTHER} > new/.env; cat new/.env; echo {SECRET}; sleep 0.15"})
    assert await output(tools, "sh show.sh") == f"B={MASK}\n{MASK}"
    assert OTHER not in str(tools.events)


async def test_a_cut_leaves_no_half_of_a_secret_that_the_command_has_just_made(tools, workspace):
    make_files(workspace, {"a": f"{' ' * 990}{SECRET}{' ' * 60_000}{SECRET}{' ' * 990}\n"})
    shown = await output(tools, f"echo A={SECRET} > .env; cat a")
    assert "line cut" in shown
    assert not re.search(f"{SECRET[:4]}|{SECRET[-4:]}", shown)


@pytest.mark.parametrize(
    "command", ["cat ~/o/.env", "cd ~/o && cat .e*", "grep -rh A ~/*/.env", "grep -r A ~"]
)
async def test_a_secret_file_elsewhere_is_masked_once_it_is_named(tools, tmp_path, command):
    make_files(tmp_path, {"user/o/.env": f"A={SECRET}"})
    assert (await output(tools, command)).endswith(f"A={MASK}")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("read", {"path": "deploy"}),
        ("read", {"path": "deploy", "offset": 3, "limit": 1}),
        ("grep", {"pattern": KEY_LINES[1][:4].replace("+", ".")}),
        ("edit", {"path": "deploy", "old_text": KEY_LINES[1][:-2] + "??", "new_text": "a"}),
        ("bash", {"command": "sed -n 3p deploy; sleep 0.1"}),
        ("bash", {"command": "sh -c 'cat -n d?ploy'"}),
        ("bash", {"command": "head -n 3 d?ploy | sed 's/^/web_1  | /'"}),
        ("bash", {"command": "tail -n 3 d?ploy"}),
        ("bash", {"command": "echo $(cat d?ploy)"}),
        ("bash", {"command": "awk '{printf \"%s\\\\n\", $0}' d?ploy"}),
        ("bash", {"command": "cat d?ploy | while read l; do echo $l; sleep 0.03; done"}),
    ],
)
async def test_no_line_of_a_private_key_is_shown(tools, workspace, name, arguments):
    make_files(workspace, {"deploy": PEM})
    await output(tools, "true")
    result = await tools(name, **arguments)
    assert MASK in result.output or "Nothing like it" in result.output
    assert not [line for line in KEY_LINES if line[2:14] in f"{result} {tools.events}"]


@pytest.mark.parametrize(
    "command",
    [
        "git show HEAD~2:prod.env",
        "git log -p --word-diff",
        "git log -p | grep A=",
        "git diff HEAD~2",
        "git grep -h A HEAD~2",
        "git cat-file -p $(git rev-parse HEAD~2:prod.env)",
        "git stash show -p | tail -n 2",
        "git diff --cached | tail -n 2",
        "sh show.sh",
    ],
)
async def test_the_versions_that_git_keeps_are_masked(tools, workspace, command):
    git(workspace, "init", "-q")
    await output(tools, "git diff")
    commit(
        workspace, {"prod.env": f"A={SECRET}\nDB_PASSWORD=hunter22\n", "show.sh": "git show HEAD~2:prod.env"}
    )
    commit(workspace, {"prod.env": f"A={OTHER}\n"})
    commit(workspace, {"prod.env": "A=1\n"})
    make_files(workspace, {"prod.env": "TOKEN=hunter33\n"})
    git(workspace, "stash")
    make_files(workspace, {"prod.env": "TOKEN=hunter44\n"})
    git(workspace, "add", ".")
    (workspace / "prod.env").unlink()
    shown = await output(tools, command)
    assert MASK in shown
    assert not [value for value in (SECRET, OTHER, "hunter") if value in shown]


CHANGES = [
    "base64 -w0",
    "base64 -w 20",
    "rev",
    "od -c",
    "od -An -tx1",
    "cut -c1-25",
    "cut -c15-",
    "fold -w 5",
    "tr a-z A-Z",
    "tr A-Z a-z",
]


@pytest.mark.parametrize("lead", ["", "#", "##"])
async def test_a_secret_that_a_command_cuts_wraps_or_encodes_is_masked(tools, workspace, lead):
    make_files(workspace, {".env": f"{lead}API_TOKEN={SECRET}\n"})
    shown = await output(tools, "; ".join(f"cat .env | {change}; echo; echo ==" for change in CHANGES))
    assert all(MASK in part for part in shown.split("\n==\n"))
    encoded = base64.b64encode((workspace / ".env").read_bytes()).decode()[20:-4]
    forms, shown = (SECRET, SECRET[::-1], SECRET.encode().hex(), encoded), "".join(shown.split())
    assert not [form[n : n + 6] for form in forms for n in range(len(form) - 5) if form[n : n + 6] in shown]


DUMPS = """\
00000000: 4442 5f50 4153 5357 4f52 443d %s  DB_PASSWORD=%s
00000010: %s 0a                             %s.

00000000  44 42 5f 50 41 53 53 57  4f 52 44 3d %s  |DB_PASSWORD=%s|
00000010  %s 0a                                    |%s.|

0000000   D   B   _   P   A   S   S   W   O   R   D   =   %s
0000020   %s  \\n"""


async def test_a_password_that_a_dump_splits_over_two_lines_is_masked(tools, workspace):
    xxd, hexdump = ("6875 6e74", "hunt", "6572 3232", "er22"), ("68 75 6e 74", "hunt", "65 72 32 32", "er22")
    text = DUMPS % (*xxd, *hexdump, "h   u   n   t", "e   r   2   2")
    make_files(workspace, {".env": "DB_PASSWORD=hunter22\n", "dumps.txt": text})
    assert await output(tools, "cat dumps.txt") == DUMPS % ((MASK,) * 10)


@pytest.mark.parametrize(
    "dump",
    [
        "00000003: 3D68 756E 74  =hunt\n00000013: 6572 3232  er22",
        "00000000: 68756e74  hunt\n00000010: 65723232  er22",
        "000000 68 75 6e 74  >hunt<\n000010 65 72 32 32  >er22<",
        "0000000   h   u   n   t\n0000016   e   r   2   2",
        "0000000   h   u   n   t\n         68  75  6e  74\n0000016   e   r   2   2\n         65  72  32  32",
    ],
)
async def test_a_dumps_offsets_and_groups_may_vary(tools, workspace, dump):
    make_files(workspace, {".env": "DB_PASSWORD=hunter22\n", "dump.txt": dump})
    shown = (await output(tools, "cat dump.txt")).replace(" ", "").lower()
    assert not [part for part in ("hunt", "er22", "756e", "7232") if part in shown]


async def test_a_value_made_of_words_is_not_masked_in_another_case(tools, workspace):
    make_files(workspace, {".env": "DB_PASSWORD=shop_db_main_login\n"})
    assert await output(tools, "echo SHOP_DB_MAIN_LOGIN shop_db_main_login") == f"SHOP_DB_MAIN_LOGIN {MASK}"


async def test_a_secret_that_appears_where_no_watch_sees_it_is_masked(tools, workspace, tmp_path):
    git(workspace, "init", "-q")
    make_files(workspace, {"a.log": SECRET, "b.log": OTHER})
    await output(tools, "true")
    git(workspace, "remote", "add", "origin", f"https://me:{SECRET}@a.invalid/r")
    assert await output(tools, "cat a.log") == MASK
    (workspace / ".env").symlink_to(tmp_path / "mounted-later")
    await output(tools, "true")
    make_files(tmp_path, {"mounted-later": f"A={OTHER}"})
    assert await output(tools, "cat b.log") == MASK


async def test_an_encoded_password_token_or_key_is_masked(tools, workspace):
    git(workspace, "init", "-q")
    git(workspace, "remote", "add", "origin", f"https://me:{OTHER}@a.invalid/r")
    make_files(workspace, {".env": "DB_PASSWORD=hunter22\n", "tls.key": PEM})
    assert await output(tools, "rev .env") == f"{MASK}=DROWSSAP_BD"
    assert await output(tools, ". ./.env; printf me:$DB_PASSWORD | base64") == f"bWU6{MASK}I="
    assert await output(tools, "git remote get-url origin | cut -c-25") == f"https://me:{MASK}"
    make_files(workspace, {"app.py": f"token = 'ghp_{SECRET}{SECRET[:12]}'"})
    assert await output(tools, "rev app.py") == f"'{MASK}' = nekot"
    assert (await output(tools, "base64 tls.key")).count(MASK) >= len(KEY_LINES)


async def test_a_password_is_masked_however_it_is_escaped(tools, workspace):
    make_files(workspace, {".env": "DB_PASSWORD='p@ss w0rd/é&!'\n"})
    forms = [r"p@ss\ w0rd/é\&\!", "p%40ss%20w0rd%2F%C3%A9%26!", r"p@ss w0rd/\xc3\xa9&!", "p@ss w0rd/é&amp;!"]
    make_files(workspace, {"app.log": " | ".join([*forms, "4070 7373 7720 7230 2f64 a9c3 2126"])})
    assert await output(tools, "cat app.log") == " | ".join([MASK] * 5)


async def test_what_a_secret_has_in_common_with_other_text_stays(tools, workspace):
    secrets = f"A_KEY=django-insecure-{SECRET}\n"
    certificate = f"-----BEGIN CERTIFICATE-----\n{BODY[10:74]}\n-----END CERTIFICATE-----"
    text = f"django-insecure-key\n{certificate}"
    make_files(workspace, {".env": f"{secrets}C_TOKEN=my-app-v2-signing-key", "tls.key": PEM})
    assert await output(tools, f"echo 'my-app-v2 {text}'") == f"my-app-v2 {text}"


async def test_only_its_signature_tells_one_json_web_token_from_another(tools, workspace):
    start = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.eyJpc3MiOiJzdXBhYmFzZSIsInJvbGUiOiJhbm9uIn0."
    source = f'Method: jwt.SigningMethodHS256,\nwant: "{start}"'
    make_files(workspace, {".env": f"A={start}{SECRET}\n", "token_test.go": source})
    assert await output(tools, "cat token_test.go") == source
    assert await output(tools, "cat .env; rev .env; cut -d. -f3 .env") == f"A={MASK}\n{MASK}=A\n{MASK}"
    assert SECRET[:4] not in await output(tools, f"cut -c-{len(start) + 16} .env")


async def test_terraforms_keys_of_tags_and_instances_are_no_secrets(tools, workspace):
    names = ["enhanced_monitoring", "kubernetes.io/role/elb", "node-role/dedicated"]
    secrets = [{"key": PHRASE}, {"index_key": SECRET}, {"key": OTHER, "value": "1"}]
    state = [{"index_key": names[0]}, {"key": names[1], "propagate_at_launch": True}, *secrets]
    taint = f'taint = {{\n  key    = "{names[2]}"\n  effect = "NO_SCHEDULE"\n}}'
    make_files(workspace, {"terraform.tfstate": json.dumps(state, indent=2), "a.tfvars": taint})
    shown = await output(tools, f"echo {' '.join(names)} {PHRASE} {SECRET} {OTHER}")
    assert shown.split() == [*names, MASK, MASK, MASK]


async def test_a_history_too_long_to_read_errs_on_the_side_of_masking(tools, workspace, monkeypatch):
    monkeypatch.setattr("toh_cli.tools.masking.sources._SECONDS_FOR_COMMITS", 0)
    git(workspace, "init", "-q")
    commit(workspace, {".env": f"API_TOKEN={SECRET}\nA={OTHER}\n"})
    commit(workspace, {".env": ""})
    assert await output(tools, "git log -p | grep ^+API") == f"+API_TOKEN={MASK}"
    assert await output(tools, "git show HEAD~:.env | tail -n 1") == f"A={MASK}"


async def test_the_main_checkouts_secrets_are_masked_in_a_worktree(open_tools, workspace):
    worktree = add_worktree(workspace)
    make_files(workspace, {"api/.env": f"A={SECRET}\n"})
    make_files(worktree, {"run.sh": f"cat {workspace}/api/.env"})
    assert await output(open_tools("full", root=worktree), "sh run.sh") == f"A={MASK}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".claude/settings.local.json", '{"env": {"GATEWAY_TOKEN": "%s", "MODEL": "opus-4"}}'),
        (".mcp.json", '{"mcpServers": {"a": {"env": {"API_KEY": "%s"}}}}'),
        (".mcp.json", '{"mcpServers": {"a": {"env": {"AZURE_STORAGE_KEY": "%s"}}}}'),
        ("~/.codex/config.toml", 'experimental_bearer_token = "%s"'),
    ],
)
async def test_a_token_in_another_agents_settings_is_masked(tools, workspace, name, text):
    make_files(workspace, {os.path.expanduser(name): text % SECRET})
    assert await output(tools, f"cat {name}") == text % MASK


async def test_a_token_in_the_users_own_settings_is_masked(tools, tmp_path):
    settings = {".gitconfig": f"[github]\ntoken = {SECRET}\n", ".cargo/config.toml": f'token = "{OTHER}"'}
    make_files(tmp_path / "user", settings)
    assert await output(tools, "git config github.token") == MASK
    assert await output(tools, "cat ~/.cargo/config.toml") == f'token = "{MASK}"'


async def test_a_nested_repository_and_a_patch_are_masked_too(tools, workspace):
    git(workspace, "init", "-q", "lib")
    commit(workspace / "lib", {".env": f"A={SECRET}\n"})
    (workspace / "lib/.env").unlink()
    assert await output(tools, "git -C lib log -p | tail -n 1") == f"+A={MASK}"
    patch = git(workspace / "lib", "diff").decode().replace(SECRET, OTHER)
    shutil.rmtree(workspace / "lib")
    make_files(workspace, {"a.patch": patch})
    assert (await output(tools, "cat a.patch")).endswith(f"-A={MASK}")


async def test_a_function_tools_result_and_the_users_own_command_are_masked(server, workspace):
    def settings() -> str:
        """The settings."""
        return (workspace / ".env").read_text()

    make_files(workspace, {".env": f"A={SECRET}"})
    server.play(calls(call("settings")), says("done"))
    async with new_agent(tools=[settings]) as agent:
        await agent.run_command("cat .env")
        await agent.run("go")
    assert server.posts[1].body.decode().count(f"A={MASK}") == 2
    assert SECRET not in server.posts[1].body.decode()


def agrees(request):
    return ApprovalResponse(allow=True)


@pytest.mark.parametrize(
    ("path", "options", "is_whole"),
    [
        (".env", {"mode": "ask", "answer": agrees}, True),
        (".env", {"mode": "auto", "rules": ["read:.env"]}, True),
        (".env", {"mode": "full", "rules": ["read:.env"]}, True),
        (".env", {"mode": "full"}, False),
        (".env", {"mode": "full", "rules": ["read:."]}, False),
        ("src/a.py", {"mode": "ask", "rules": ["read:src/a.py"]}, True),
        ("src/a.py", {"mode": "ask", "rules": ["read:src", "edit:src/a.py", "read:.env"]}, False),
    ],
)
async def test_only_a_read_that_the_user_allowed_by_name_is_whole(
    open_tools, workspace, path, options, is_whole
):
    make_files(workspace, {".env": f"A={SECRET}", "src/a.py": f"A={SECRET}"})
    tools = open_tools(**options)
    assert (SECRET in (await tools("read", path=path)).output) == is_whole
    assert SECRET not in (await tools("grep", pattern="A", path=path)).output
    assert SECRET not in await output(tools, f"cat {path}")


CONFIG = f'host = "a"\r\ntoken = "{SECRET}"  # ours\r\nport = 1\r\n'


@pytest.fixture
async def shown(tools, workspace):
    """The model has seen config.py, with its token masked."""
    make_files(workspace, {".env": f"API_TOKEN={SECRET}", "config.py": CONFIG})
    await tools("read", path="config.py")
    return tools


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("port = 1", "port = 2"),
        (f'token = "{MASK}"  # ours\nport = 1', f'token = "{MASK}"  # ours\nport = 2'),
        (f'host = "a"\ntoken = "{MASK}"', f'host = "b"\ntoken = "{MASK}"'),
        (f'"{MASK}"', 'os.environ["API_TOKEN"]'),
        (MASK, "[removed]"),
    ],
)
async def test_edit_works_beside_a_mask_and_can_remove_the_secret(shown, workspace, old, new):
    result = await shown("edit", path="config.py", old_text=old, new_text=new)
    old, new = (text.replace(MASK, SECRET).replace("\n", "\r\n") for text in (old, new))
    assert (workspace / "config.py").read_bytes().decode() == CONFIG.replace(old, new)
    assert SECRET not in str(result)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("write", {"path": "config.py", "content": CONFIG.replace(SECRET, MASK)}),
        ("write", {"path": "copy.py", "content": f'token = "{MASK}"'}),
        ("write", {"path": "copy.yml", "content": f"apiKey: {MASK}"}),
        ("edit", {"path": "config.py", "old_text": f'n = "{MASK}"  # o', "new_text": f'x = "{MASK}"  # y'}),
        ("edit", {"path": "config.py", "old_text": "port = 1", "new_text": f'token = "{MASK}"'}),
        ("bash", {"command": f"echo 'API_TOKEN={MASK}' > .env"}),
        ("bash", {"command": f'cat > config.py <<EOF\ntoken = "{MASK}"\nEOF'}),
        ("bash", {"command": f"sed -i 's/^port.*/token = {MASK}/' config.py"}),
    ],
)
async def test_a_mask_is_not_written_in_place_of_a_secret(shown, workspace, name, arguments):
    before = {file: file.read_bytes() for file in workspace.iterdir()}
    assert "is a mask" in (await shown(name, **arguments)).output
    assert {file: file.read_bytes() for file in workspace.iterdir()} == before


async def test_a_resumed_conversation_does_not_write_its_masks_either(shown, open_tools):
    resumed = open_tools("full")
    resumed.session = shown.session
    assert (await resumed("write", path="copy.py", content=f'token = "{MASK}"')).status == "error"


async def test_the_text_of_a_mask_can_be_written_for_its_own_sake(shown, workspace):
    make_files(workspace, {"log.py": f'password = "{MASK}"\n'})
    results = [
        await shown("edit", path="log.py", old_text=f'"{MASK}"', new_text=f'("{MASK}")'),
        await shown("write", path="notes.md", content=f"The log shows {MASK} instead."),
        await shown("bash", command=f"grep -cF 'password = (\"{MASK}' log.py 2>/dev/null"),
    ]
    assert [result.status for result in results] == ["ok"] * 3


@pytest.mark.parametrize(
    "piece", ["sk-", "eyJ", "://a:", "a=", '"a":"', "token='", "-----BEGIN PRIVATE KEY-----"]
)
async def test_text_that_repeats_the_start_of_a_secret_is_not_slow(tools, workspace, piece):
    make_files(workspace, {".env": piece * (10_000 // len(piece)) + "@"})
    started = time.process_time()
    await output(tools, "cat .env")
    assert time.process_time() - started < 2
