"""Runs this checkout of toh in Harbor, for Terminal-Bench, SWE-bench and its other data sets.

Usage: PYTHONPATH=scripts harbor run --agent harbor_agent:Toh --model PROVIDER/MODEL --dataset NAME

Harbor imports this file in its own environment, so it does not import toh. See docs/performance.md.
"""

import json
import shlex
import tarfile
import tempfile
from pathlib import Path
from typing import Annotated, Literal

from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed import base
from harbor.agents.options import Cli, InstalledAgentOptions
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext

CHECKOUT = Path(__file__).resolve().parent.parent
SOURCES = ("pyproject.toml", "README.md", "LICENSE", "toh_cli")
FOLDER = "/installed-agent/toh"  # In the task's environment.
TOH = f"TOH_HOME={FOLDER}/home {FOLDER}/bin/toh"
INSTALL = f"""
cd {FOLDER} && tar -xzf source.tar.gz
export UV_INSTALL_DIR=$PWD/bin UV_NO_MODIFY_PATH=1 UV_TOOL_BIN_DIR=$PWD/bin UV_TOOL_DIR=$PWD/tools
export UV_PYTHON_INSTALL_DIR=$PWD/python PATH=$PATH:$PWD/bin
command -v uv >/dev/null || curl -LsSf https://astral.sh/uv/install.sh | sh
uv tool install --quiet --compile-bytecode --python '>=3.11' './source[aws]'
"""
# By these Harbor decides which trials to run again. Any other failure is a NonZeroAgentExitCodeError.
ERRORS = {
    "PROVIDER_UNAUTHORIZED": base.AgentAuthenticationError,
    "PROVIDER_SECRET_MISSING": base.AgentAuthenticationError,
    "MODEL_NOT_CONFIGURED": base.ModelNotFoundError,
    "RATE_LIMIT": base.ApiRateLimitError,
    "QUOTA": base.ApiUsageLimitError,
    "SERVER": base.ApiInternalServerError,
    "STREAM_FAILED": base.ApiConnectionClosedError,
    "TIMEOUT": base.ApiResponseStalledError,
    "NETWORK_ERROR": base.NetworkConnectionError,
    "CONTEXT_WINDOW_EXCEEDED": base.ContextWindowExceededError,
    "CONTENT_FILTER": base.AgentSafetyRefusalError,
}


class TohOptions(InstalledAgentOptions):
    """What `--agent-kwarg NAME=VALUE` takes."""

    reasoning_effort: Annotated[str | None, Cli("--thinking")] = None
    tool_set: Annotated[Literal["standard", "minimal"] | None, Cli("--tool-set")] = None
    max_steps: Annotated[int | None, Cli("--max-steps")] = None
    max_cost: Annotated[float | None, Cli("--max-cost")] = None
    check: Annotated[str | None, Cli("--check")] = None
    attempts: Annotated[int | None, Cli("--attempts")] = None
    attempt_models: str = ""  # With commas between them.
    web_search: bool = False  # Off by default, since a search can find a task's published solution.


class Toh(base.BaseInstalledAgent):
    capabilities = AgentCapabilities(atif=True, native_config=True, reasoning_effort=True)
    SYSTEM_PACKAGES = base.BaseInstalledAgent.SYSTEM_PACKAGES | {
        "bubblewrap": base.PackageSpec(("bwrap",), base.PackageSpec.standard("bubblewrap").packages)
    }
    options_model = TohOptions
    options: TohOptions

    @staticmethod
    def name() -> str:
        return "toh"

    def get_version_command(self) -> str:
        return f"{TOH} --version"

    def parse_version(self, stdout: str) -> str:
        return stdout.split()[-1]

    async def install(self, environment: BaseEnvironment) -> None:
        sandbox = ("bubblewrap",) if self.options.attempts else ()
        await self.ensure_system_dependencies(environment, ("curl", "tar", *sandbox))
        await self.exec_as_root(environment, f"mkdir -p {FOLDER} && chmod 777 {FOLDER}")
        with tempfile.NamedTemporaryFile() as archive:
            with tarfile.open(archive.name, "w:gz") as tar:
                for name in SOURCES:
                    tar.add(CHECKOUT / name, f"source/{name}", filter=_without_bytecode)
            Path(archive.name).chmod(0o644)
            await environment.upload_file(archive.name, f"{FOLDER}/source.tar.gz")
        await self.exec_as_agent(environment, f"set -e; {INSTALL}")

    async def configure(self, environment: BaseEnvironment) -> None:
        await self.exec_as_agent(environment, f"mkdir -p {FOLDER}/home")
        if isinstance(config := self.config_source, Path):
            await self._upload(environment, "home/config.toml", config.read_text(encoding="utf-8-sig"))
        elif config is not None:
            raise ValueError("config must be the path of a config.toml.")

    @base.with_prompt_template
    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        await self._upload(environment, "instruction.md", instruction)
        logs = shlex.quote(str(self.environment_logs_dir))
        command = f"{TOH} {self._flags()} < {FOLDER}/instruction.md > {logs}/toh.jsonl 2> {logs}/toh.txt"
        try:
            done = await environment.exec(command, env=self._keys())
        finally:  # Also when Harbor's time limit cancels the run.
            newest = f"$({TOH} sessions list | sed 's/ .*//;q')"
            await environment.exec(f'{TOH} sessions export "{newest}" -f atif -o {logs}/trajectory.json')
        if done.return_code:
            _raise_unless_incomplete((await environment.exec(f"tail -n 1 {logs}/toh.jsonl")).stdout or "")

    def populate_context_post_run(self, context: AgentContext) -> None:
        if (trajectory := self.logs_dir / "trajectory.json").exists():
            totals = json.loads(trajectory.read_bytes())["final_metrics"]
            context.n_input_tokens = totals["total_prompt_tokens"]
            context.n_cache_tokens = totals["total_cached_tokens"]
            context.n_output_tokens = totals["total_completion_tokens"]
            context.cost_usd = totals["total_cost_usd"]

    @property
    def _attempt_models(self) -> list[str]:
        return self.options.attempt_models.replace(",", " ").split()

    def _flags(self) -> str:
        """The task's container is the sandbox. Attempts need toh's own, to keep them apart."""
        flags = ["--jsonl", "--mode", "auto" if self.options.attempts else "full"]
        flags += [] if self.options.attempts else ["--keep-jobs"]  # Some tasks must leave a server running.
        flags += ["--web-search" if self.options.web_search else "--no-web-search"]
        flags += ["--model", self.model_name] if self.model_name else []
        flags += (word for model in self._attempt_models for word in ("--attempt-model", model))
        return f"{shlex.join(flags)} {self.build_cli_flags()}"

    def _keys(self) -> dict[str, str]:
        """The usual variables of each provider in use. Harbor's `--agent-env` passes any other."""
        providers = (model.partition("/")[0] for model in (self.model_name or "", *self._attempt_models))
        prefixes = {provider.removesuffix("-official").replace("-", "_").upper() for provider in providers}
        names = (f"{prefix}_{suffix}" for prefix in prefixes for suffix in ("API_KEY", "BASE_URL"))
        return {name: value for name in names if (value := self._get_env(name))}

    async def _upload(self, environment: BaseEnvironment, name: str, text: str) -> None:
        await self._upload_config_text(
            environment, content=text, remote_path=f"{FOLDER}/{name}", filename="text"
        )


def _without_bytecode(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in member.name else member


def _raise_unless_incomplete(last_event: str) -> None:
    """A turn that stopped at a limit or a failing check has done work, which the verifier judges."""
    try:
        error = json.loads(last_event)["error"]
        code, reason, message = error["code"], error["reason"], error["message"]
    except (ValueError, KeyError, TypeError):
        raise base.NonZeroAgentExitCodeError("toh ended without a result. See toh.txt.") from None
    if code != "INCOMPLETE":
        raise ERRORS.get(reason, ERRORS.get(code, base.NonZeroAgentExitCodeError))(f"{reason}: {message}")
