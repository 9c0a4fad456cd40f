"""The commands that run the agent: `toh [chat]`, `toh resume`, `toh review` and `toh acp`."""

import os
import stat
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from toh_cli.cli.commands import run, with_flags
from toh_cli.cli.flags import FLAGS, PICK_SESSION, Flag
from toh_cli.cli.output import console, say
from toh_cli.core.errors import TohError
from toh_cli.core.events import Event, Severity, TurnResult
from toh_cli.core.messages import Text, UserPart

app, resume_app, review_app, acp_app = (typer.Typer(add_completion=False) for _ in range(4))

Prompt = Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="In quotes. Piped input follows it.")]

_CHAT_FLAGS = {name for panel in FLAGS.values() for name in panel}
_REVIEW_FLAGS = {
    "base": Flag("--base", str, "REF", "Review the branch since it left REF."),
    "commit": Flag("--commit", str, "SHA", "Review one commit."),
    "fail_on": Flag("--fail-on", Severity, "SEVERITY", "Exit with 6 for a finding of low, medium or high."),
}
_SHARED_WITH_REVIEW = (*FLAGS["Model"], *FLAGS["Limits"], "deny", "cwd", "json", "jsonl", "record", "replay")
_SHARED_WITH_ACP = ("provider", "model", "mode", "allow", "deny", "max_steps", "check", "attempts")


def _panels(names: Collection[str]) -> dict[str, dict[str, Flag]]:
    return {panel: {name: flags[name] for name in flags if name in names} for panel, flags in FLAGS.items()}


@app.command()
@with_flags(FLAGS)
def chat(prompt: Prompt = None, **given: Any) -> None:
    """Run one turn on a prompt or piped input. With neither, open the chat."""
    from toh_cli.cli.launch import launch

    raise typer.Exit(launch(given | {"prompt": prompt}))


@resume_app.command()
@with_flags(_panels(_CHAT_FLAGS - {"resume", "continue_"}))
def resume(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The start of it is enough.")] = None,
    prompt: Prompt = None,
    last: Annotated[bool | None, typer.Option("--last", help="This folder's newest session.")] = None,
    **given: Any,
) -> None:
    """Resume a session. Without an id, pick one from a list."""
    if id is None and not last:
        id = PICK_SESSION
    elif last and prompt is None:  # With --last, a single argument is the prompt.
        prompt, id = id, None
    chat(prompt, resume=id, continue_=last, **given)


@review_app.command()
@with_flags({"Review": _REVIEW_FLAGS} | _panels(_SHARED_WITH_REVIEW))
def review(
    focus: Annotated[str, typer.Argument(metavar="[FOCUS]", help="What to look at most, in quotes.")] = "",
    **given: Any,
) -> None:
    """Review the uncommitted work, a branch or a commit. It changes nothing."""
    from toh_cli.agent.review import PROMPT, Reviewer
    from toh_cli.cli.launch import options_from, output_format
    from toh_cli.cli.one_shot import PipePrinter, run_one_shot
    from toh_cli.sessions.store import session_for

    class ReviewPrinter(PipePrinter):
        def show(self, event: Event) -> None:
            if isinstance(event, TurnResult) and self._format == "text":
                _print_findings(event)
            else:
                super().show(event)

    async def prompt(_: Path) -> list[UserPart]:
        return [Text(f"{PROMPT} {focus}".strip())]

    if given["base"] and given["commit"]:
        raise TohError("USAGE", "--base and --commit cannot be used together.", "Leave one of them out.")
    options, format = options_from(given | {"no_session": True}), output_format(given)
    reviewer = partial(Reviewer, **{name: given[name] for name in _REVIEW_FLAGS})
    status = run_one_shot(options, session_for(options), prompt, format, reviewer, ReviewPrinter(format))
    raise typer.Exit(status)


@acp_app.command()
@with_flags(_panels(_SHARED_WITH_ACP))
def acp(
    context: typer.Context, login: Annotated[bool, typer.Option("--login", hidden=True)] = False, **given: Any
) -> None:
    """Serve an editor over the Agent Client Protocol, on stdin and stdout."""
    from toh_cli.cli.launch import options_from

    if login:  # To sign in, an editor runs its usual command in a terminal, with this flag added.
        from toh_cli.cli.commands import providers

        providers.login(context, given["provider"])
        return
    options = options_from(given)
    if os.path.samestat(os.fstat(0), os.stat(os.devnull)):
        return  # No editor is connected, so there is nothing to serve.
    if not (_is_stream(0) and _is_stream(1)):
        hint = "Set it up as an agent in your editor, which then starts it."
        raise TohError("USAGE", "toh acp talks over pipes, not files.", hint)
    from toh_cli.acp.server import serve

    run(serve(options))


def _print_findings(result: TurnResult) -> None:
    from toh_cli.render.notices import TurnSummary
    from toh_cli.render.review import FindingBlock, as_annotation, findings_in, format_finding

    findings = findings_in(result)
    for finding in findings:
        if os.environ.get("GITHUB_ACTIONS") == "true":
            print(as_annotation(finding))
        elif sys.stdout.isatty():
            console().print("", FindingBlock(finding))
        else:
            print(format_finding(finding))
    sys.stdout.flush()
    if result.ok and result.steps and not findings:
        say("No findings.")
    if result.steps and sys.stdout.isatty():
        console().print("", TurnSummary((), result.usage, result.cost_usd, result.seconds))


def _is_stream(descriptor: int) -> bool:
    kind = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(kind) or stat.S_ISSOCK(kind) or os.isatty(descriptor)
