import os
import shutil

import pytest
from support.tools import git, make_files

from toh_cli.core.errors import TohError
from toh_cli.tools.permissions.paths import PathPolicy, is_secret_name, may_have_secret_name

SECRET = """
    secrets.toml Secrets.yaml prod.tfvars a.auto.tfvars.json service-account-ci.json .env-prod kubeconfig
    AuthKey_1.p8 site.key.bak site.pem.old site.key~ id_rsa_old id_ed25519.2024-01-02 a.tfstate.backup .env~
    credentials.yml key.properties .secrets .vault_pass
"""
ORDINARY = """
    .env.example .env-sample secrets.example.yaml id_rsa.pub main.py.bak keys.txt environment.yml 2024
    cacert.pem example.env
"""


def test_secret_names_cover_their_backups_and_leave_templates():
    assert [name for name in SECRET.split() if not is_secret_name(name)] == []
    assert [name for name in SECRET.split() if not may_have_secret_name(["a", name, "b"])] == []
    assert is_secret_name(".env copy 2")
    assert [name for name in ORDINARY.split() if is_secret_name(name)] == []


def test_a_module_named_secrets_is_secret_only_if_git_ignores_it_by_name(workspace):
    git(workspace, "init", "-q")
    names = ["lib/secrets.py", "dist/secrets.js", "site/secrets.py"]
    make_files(workspace, dict.fromkeys(names, "") | {".gitignore": "dist\n/site/secrets.py\n"})
    assert [PathPolicy(workspace).is_secret(workspace / name) for name in names] == [False, False, True]


def test_git_is_not_asked_about_each_translation(workspace, monkeypatch):
    names = [f"locales/{number}/auth.json" for number in range(20)]
    make_files(workspace, dict.fromkeys(names, "{}"))
    git(workspace, "init", "-q")
    git(workspace, "add", ".")
    monkeypatch.setenv("PATH", f"{workspace.parent}/bin:{os.environ['PATH']}")
    make_files(workspace.parent, {"bin/git": f'#!/bin/sh\necho >> $0.log\nexec {shutil.which("git")} "$@"'})
    (workspace.parent / "bin/git").chmod(0o755)
    policy = PathPolicy(workspace)
    assert not any(policy.is_secret(workspace / name) for name in names)
    assert (workspace.parent / "bin/git.log").read_text() == "\n"


async def test_a_login_with_an_everyday_name_is_secret_only_if_git_ignores_it_as_such(open_tools, workspace):
    git(workspace, "init", "-q")
    secret = {"secrets/db_password.txt": "Tr0ub4dor-and-3\n", "auth.json": '{"password": "c0rrect-horse"}'}
    plain = {"locales/auth.json": '{"password": "Passwort"}', "dist/reset_password.txt": "Click here"}
    plain["tokenizer/token.json"] = "{}"
    make_files(workspace, secret | plain | {".gitignore": "secrets/\n/auth.json\ndist\ntokenizer\n"})
    assert [name for name in secret | plain if PathPolicy(workspace).is_secret(workspace / name)] == [*secret]
    output = (await open_tools("full")("bash", command="cat secrets/* auth.json locales/*")).output
    assert [word in output for word in ("Tr0ub4dor", "horse", "Passwort")] == [False, False, True]


def test_a_module_becomes_secret_once_git_ignores_it_and_stays_so(workspace):
    git(workspace, "init", "-q")
    policy = PathPolicy(workspace)
    for rules, is_secret in (("", False), ("secrets.py", True), ("", True)):
        make_files(workspace, {"secrets.py": "", ".gitignore": rules})
        assert policy.is_secret(workspace / "secrets.py") == is_secret


TEMPLATE = """\
{{- $password := (and .Values.db.password (not .Values.db.existingSecret)) }}
kind: Secret
metadata:
  name: {{ template "db.fullname" . }}-login
type: Opaque
data:
  password: '{{ .Values.db.password | b64enc }}'
"""
BLOCK = "-----BEGIN {0}-----\nQm7Zx2Lw9Vt4Rz8Kp3Wn6Hd5{0[0]}\n-----END {0}-----\n"
NPMRC = "# For pnpm\npublic-hoist-pattern[]=@types/*\n//npm.invalid/:_authToken=${NPM_TOKEN}\n"


@pytest.mark.parametrize("mode", ["ask", "auto"])
@pytest.mark.parametrize(
    ("name", "text", "secrets"),
    [
        ("a.pem", BLOCK.format("PUBLIC KEY") + BLOCK.format("X509 CRL"), [BLOCK.format("EC PRIVATE KEY")]),
        (".npmrc", NPMRC, ["_auth=hunter", "registry=https://me:pw@a.invalid", "# old token: hunter"]),
        (".npmrc", "", ["registry=https://npm.invalid/1abcde-fghijklmnop/me/", "hunter"]),
        (
            "templates/secrets.yaml",
            TEMPLATE,
            ["  a: aHVudGVy", '  a: {{ "hunter" | b64enc }}', "  name: hunter"],
        ),
        ("templates/secrets.yaml", TEMPLATE, ['  a: {{ include "a" . | default "hunter" }}']),
    ],
)
async def test_a_file_that_plainly_holds_no_secret_needs_no_approval(
    open_tools, workspace, mode, name, text, secrets
):
    tools = open_tools(mode)
    make_files(workspace, {name: text, f".secrets/{name}": text})
    assert (await tools("read", path=name)).status == "ok"
    assert (await tools("bash", command=f"cat {name}")).output.startswith(text.strip())
    assert not tools.permissions.policy.edit_concern(workspace / name)
    assert (await tools("read", path=f".secrets/{name}")).status == "denied"
    for secret in secrets:
        make_files(workspace, {name: text + secret})
        assert (await tools("read", path=name)).status == "denied"
        assert tools.permissions.policy.edit_concern(workspace / name)


async def test_a_token_that_such_a_file_once_held_is_still_guarded(open_tools, workspace):
    git(workspace, "init", "-q")
    for text in ("_authToken=hunter22\n", NPMRC):
        make_files(workspace, {".npmrc": text})
        git(workspace, "add", ".")
        git(workspace, "commit", "-qm", "change")
    assert (await open_tools("ask")("bash", command="git log -p -- .npmrc | cut -c-18")).status == "denied"
    assert "hunter" not in (await open_tools("ask")("bash", command="git show HEAD~:.npmrc")).output


async def test_a_link_is_judged_by_its_own_name_and_by_its_targets(open_tools, workspace):
    make_files(workspace, {"values": "A=1", "site.key": "k", ".env.example": "A="})
    for link, target in {
        "prod.env": "values",
        "notes": "site.key",
        "via": "prod.env",
        ".env": ".env.example",
    }.items():
        (workspace / link).symlink_to(target)
    statuses = [
        (await open_tools("ask")("read", path=name)).status for name in ("prod.env", "via", "notes", ".env")
    ]
    assert statuses == ["denied", "denied", "denied", "ok"]
    assert (await open_tools("ask", ["read:prod.env"])("read", path="prod.env")).status == "ok"


async def test_a_rule_for_a_link_does_not_cover_another_secret_file(open_tools, workspace):
    make_files(workspace, {"site.key": "k"})
    (workspace / ".env").symlink_to("site.key")
    assert (await open_tools("ask", ["read:.env"])("read", path=".env")).status == "denied"


async def test_an_installed_library_is_read_without_asking(open_tools):
    tools = open_tools("ask")
    assert (await tools("read", path="/usr/bin/zcat")).status != "denied"
    assert (await tools("read", path=f"/proc/{os.getpid()}/environ")).status == "denied"


@pytest.mark.parametrize("folder", ["missing", "~", "/"])
def test_only_a_projects_folder_can_be_added(workspace, folder):
    with pytest.raises(TohError):
        PathPolicy(workspace).add_root(folder)
