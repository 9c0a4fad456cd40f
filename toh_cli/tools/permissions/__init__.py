"""Whether a call may go on: by the mode, by a rule, or by asking the user."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from toh_cli.core.errors import TohError, ToolDenied
from toh_cli.core.events import ApprovalRequest, ApprovalRequested, ApprovalResponse, Emit, Notice
from toh_cli.core.options import AgentMode, Mode
from toh_cli.core.paths import holds_home, real_path, relative_if_inside
from toh_cli.core.secrets import Redactor
from toh_cli.tools.permissions.paths import PROTECTED, SECRET, PathPolicy
from toh_cli.tools.permissions.rules import (
    Rule,
    RuleInfo,
    RuleSource,
    parse_rule,
    remove_saved_rule,
    rule_for_path,
    rule_for_url,
    save_rule,
    saved_rules,
    split_path_pattern,
)

if TYPE_CHECKING:
    from toh_cli.tools.permissions.commands import CommandJudge
    from toh_cli.tools.permissions.deny import DenyRules

__all__ = ["Permissions", "RuleInfo"]

_MODES: dict[Mode, str] = {
    "read-only": "You can read the repository, also with commands that only read. All else is refused.",
    "ask": "You can read the repository, also with commands that only read. Edits outside /tmp, "
    "other commands, secret files and outside files need approval.",
    "auto": "You can read and edit the workspace. Commands run in a sandbox: no network, .git read-only, "
    "writes only to the workspace and a /tmp that ends with the session; no credential variables, untracked "
    "secret files or other projects. Leaving it, secret files and outside files need approval.",
    "full": "Every call runs without approval.",
}
_AUTO_WITHOUT_SANDBOX = (
    "You can read and edit the workspace. There is no sandbox here, so commands that do more than read "
    "need approval, as do secret files and outside files."
)
_MAX_DESCRIBED_LENGTH = 300  # Of a list of rules in the system prompt.

AskUser = Callable[[ApprovalRequest], Awaitable[ApprovalResponse]]
# Reads the deny rules of the settings, each with the folder that its relative path starts from.
ReadDenyRules = Callable[[], Iterable[tuple[str, Path]]]


class Permissions:
    def __init__(
        self,
        root: Path,
        mode: Mode,
        rules: Sequence[str],
        redactor: Redactor,
        *,
        approve: AskUser | None = None,
        deny: Sequence[str] = (),
        read_deny_rules: ReadDenyRules = tuple,
    ) -> None:
        """Without `approve` there is nobody to ask, so what needs approval is denied."""
        self.chosen_mode: AgentMode = mode
        self.policy = PathPolicy(root)
        self.blocked: list[ApprovalRequest] = []  # What was denied because there was nobody to ask.
        self.trusted_urls: set[str] = set()  # Any other URL could carry private text away.
        self._allow: dict[RuleSource, list[Rule]] = {
            "flag": list(map(parse_rule, rules)),
            "settings": [],
            "saved": list(map(parse_rule, saved_rules(self.policy.root))),
            "session": [],
        }
        self._deny: dict[RuleSource, list[tuple[Rule, Path]]] = {
            "flag": [(parse_rule(text), self.policy.root) for text in deny]
        }
        self._read_deny_rules = read_deny_rules
        self._redactor = redactor
        self._approve = approve
        self._asking = asyncio.Lock()
        self.reload_deny_rules()

    @property
    def mode(self) -> Mode:
        return "read-only" if self.chosen_mode == "plan" else self.chosen_mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        self.chosen_mode = mode

    @property
    def is_planning(self) -> bool:
        return self.chosen_mode == "plan"

    @property
    def effective_mode(self) -> Mode:
        """The mode that calls are judged by. A workspace that holds the home folder confines nothing."""
        return "ask" if self.mode == "auto" and self._holds_home else self.mode

    def describe(self) -> str:
        """What the mode and the rules allow, for the model."""
        mode = self.effective_mode
        allowed = _AUTO_WITHOUT_SANDBOX if mode == "auto" and not self._has_sandbox else _MODES[mode]
        sentences = [f"Permission mode: {mode}.", allowed]
        if added := self.policy.roots[1:]:
            sentences.append(f"The workspace includes {', '.join(map(str, added))}.")
        rules = self.rules()
        if mode in ("ask", "auto"):
            if not self._approve:
                sentences.append("There is no terminal to ask on, so whatever needs approval is denied.")
            sentences += _describe_rules("Already approved", rules, "allow")
        return " ".join([*sentences, *_describe_rules("Forbidden by any means", rules, "deny")])

    # Rules

    def rules(self) -> list[RuleInfo]:
        deny = (RuleInfo(rule.text, "deny", key) for key, rules in self._deny.items() for rule, _ in rules)
        allow = (RuleInfo(rule.text, "allow", key) for key, rules in self._allow.items() for rule in rules)
        return list(dict.fromkeys((*deny, *allow)))

    def set_settings_rules(self, allow: Sequence[str]) -> None:
        self._allow["settings"] = list(map(parse_rule, allow))

    @contextmanager
    def allowing(self, rules: Sequence[str]) -> Iterator[None]:
        """For the turn of a command that has `allowed-tools`."""
        self._allow["command"] = list(map(parse_rule, rules))
        try:
            yield
        finally:
            del self._allow["command"]

    def reload_deny_rules(self) -> None:
        """Apply the deny rules that the settings hold now. Raises if one is broken."""
        try:
            self._deny["settings"] = [(parse_rule(text), root) for text, root in self._read_deny_rules()]
        except TohError as error:
            if error.reason != "USAGE":
                raise
            raise TohError("CONFIG", f"The setting deny is wrong. {error.message}", error.hint) from None
        rules = [each for rules in self._deny.values() for each in rules]
        self._denied = self._as_deny_rules(rules) if rules else None

    async def remove_rule(self, text: str) -> None:
        """Take back an allow rule: a saved one for good, a flag's for the rest of this session."""
        found = [rule for rule in self.rules() if rule.text == text]
        sources = {rule.source for rule in found if rule.effect == "allow"}
        if not found:
            raise TohError("USAGE", f"There is no rule {text!r}.", "Check its spelling.")
        if "settings" in (sources or {rule.source for rule in found}):
            raise TohError("USAGE", f"The rule {text!r} is in a settings file.", "Remove it there.")
        if not sources:
            raise TohError("USAGE", f"The rule {text!r} was given with --deny.", "Start toh without it.")
        if "saved" in sources:
            await asyncio.to_thread(remove_saved_rule, self.policy.root, text)
        for source in sources:
            self._allow[source] = [rule for rule in self._allow[source] if rule.text != text]

    async def add_rule(self, text: str, emit: Emit, *, save: bool) -> None:
        """Allow from now on: with `save` in this project, else for this session."""
        try:
            self._allow["session"].append(rule := parse_rule(text))
            if save:
                await asyncio.to_thread(save_rule, self.policy.root, self._redactor.redact(text))
                self._allow["session"].remove(rule)
                self._allow["saved"].append(rule)
                emit(Notice(f"Saved the rule {text} for this project. /permissions in the chat removes it."))
        except (TohError, OSError) as error:
            emit(Notice(f"The rule was not saved. {error}"))

    # Calls

    async def require(self, request: ApprovalRequest, emit: Emit) -> ApprovalResponse | None:
        """Return once the call may go on, with the user's answer if any. Else raise `ToolDenied`."""
        if not self.check(request):
            return None
        async with self._asking:
            # The answer to an earlier question may have added a rule or changed the mode.
            if not (question := self.check(request)):
                return None
            question = replace(question, offers_auto=await self._auto_would_allow(request))
            response = await self._ask(question, emit)
            if not response.allow:
                if response.feedback:
                    raise ToolDenied(f"The user denied this call. They said: {response.feedback}")
                raise ToolDenied("The user denied this call.", "Do not try it another way.")
            return response

    async def ask(self, question: ApprovalRequest, emit: Emit) -> bool:
        """Ask the user, whatever the mode and the rules say."""
        async with self._asking:
            return (await self._ask(question, emit)).allow

    def check(self, request: ApprovalRequest) -> ApprovalRequest | None:
        """What to ask the user, or None if the call is allowed. Raises `ToolDenied` if it cannot ask."""
        self.check_denied(request, sandboxed=False)
        decision = request.decision
        question = None if self.mode == "full" else self._question_for(request)
        if decision and decision.effect == "ask":
            reasons = (question.why if question else "", decision.why)
            question = replace(request, why=", ".join(filter(None, reasons)))
        elif decision and question and self.mode != "read-only" and question.why not in (SECRET, PROTECTED):
            return None
        if not question:
            return None
        if self._redactor.holds_key(question.rule):
            question = replace(question, rule="")
        question = self._redactor.redact_content(question)
        why = f" ({question.why})" if question.why else ""
        if self.mode == "read-only":
            message = f"Denied: {'plan mode' if self.is_planning else 'the mode'} is read-only{why}."
            raise ToolDenied(message, "Go on without it, or say what you would do.")
        if not self._approve:
            self.blocked.append(question)
            raise ToolDenied(
                f"Denied: this needs approval{why}, and there is no terminal to ask on.",
                "Do not try it another way; tell the user what is left to do.",
            )
        return question

    def check_denied(self, request: ApprovalRequest, *, sandboxed: bool = True) -> None:
        """Raise `ToolDenied` if a deny rule matches. That is the user's decision, so the turn goes on.

        A command that turns out to run without a sandbox goes on to `require`, which checks it again.
        """
        rule, advice = self._denied.against(request, sandboxed=sandboxed) if self._denied else ("", "")
        if rule:
            raise ToolDenied(f"Denied by the user's rule {rule}.", advice)

    def matches(self, rule: str, request: ApprovalRequest) -> bool:
        """Whether the call would go against `rule`, if that were a deny rule."""
        rules = self._as_deny_rules([(parse_rule(rule), self.policy.root)])
        return bool(rules.against(request, sandboxed=False)[0])

    def only_reads(self, command: str, *, sandboxed: bool) -> bool:
        """Whether `command` may run although nobody approved it. `sandboxed` means with nothing writable."""
        return self.mode != "full" and self._command_judge(sandboxed=sandboxed).only_reads(command)

    def concern_in_sandbox(self, command: str) -> str:
        """Why a command needs approval although `auto` confines it; empty if it does not."""
        from toh_cli.tools.permissions.commands import packed_files

        files = packed_files(command, self.policy) if self.policy.files_with_secrets else ()
        for file in files:
            if self._has_sandbox and not self.allows_secret_file(file):
                name = relative_if_inside(file, self.policy.root) if file.is_file() else "a secret file"
                return f"it may print {name} in a form that toh cannot mask"
        return ""

    def denied_paths(self, kind: str, candidates: Callable[[], Iterable[str | Path]]) -> list[Path]:
        """The real paths that the deny rules of `kind` close, none inside another. Some may not exist.

        `candidates` gives the absolute paths of files and folders, and is called only for a wildcard.
        """
        return self._denied.paths(kind, candidates) if self._denied else []

    def denies_reading(self, path: Path) -> bool:
        return bool(self._denied and self._denied.for_path("read", path))

    def is_private(self, path: Path) -> bool:
        """Whether a file must not be read on a project's word: it is secret, or a rule denies it."""
        real = self.policy.follow(path)
        return self.policy.is_secret(real) or self.denies_reading(real)

    def covers_command(self, command: str, rules: Sequence[str]) -> bool:
        """Whether each part of `command` matches one of `rules` or only reads, whatever the mode."""

        def allows_path(kind: str, path: Path) -> bool:
            return kind == "read" and self._allows_path(kind, path)

        judge = replace(self._command_judge(), allows_path=allows_path)
        return not any(judge.violations(command, list(map(parse_rule, rules))))

    def allows_secret_file(self, path: Path) -> bool:
        """Whether a rule names it. The mode `full` does not."""
        rules = (rule for rules in self._allow.values() for rule in rules if rule.kind in ("read", "edit"))
        names = self.policy.names_of(path)
        is_named = any(rule.names_file(name, self.policy) for rule in rules for name in names)
        return is_named and not self.denies_reading(path)

    def named_places(self) -> list[Path]:
        """The files and folders outside the repository that rules name, for the sandbox to show."""
        from toh_cli.tools.visibility import is_too_broad

        named = (
            split_path_pattern(rule.pattern, self.policy.root) for rule in self._rules_for("read", "edit")
        )
        whole = (base for base, pattern in named if pattern in ("", "./**"))
        outside = (base for base in whole if not any(map(base.is_relative_to, self.policy.tops)))
        return [path for path in map(real_path, outside) if not is_too_broad(path)]

    def could_leave_sandbox(self, request: ApprovalRequest) -> bool:
        """Whether a rule allows the command, or there is somebody to ask. One that only reads stays in it."""
        is_grantable = self.can_ask or not self._question_for(request)
        return is_grantable and not self.only_reads(request.subject, sandboxed=False)

    @property
    def can_ask(self) -> bool:
        return self._approve is not None

    def allows_variable(self, name: str) -> bool:
        """Whether a rule passes it to sandboxed commands."""
        return self._has_rule("env", name) and not self.denies_variable(name)

    def denies_variable(self, name: str) -> bool:
        """Whether a rule keeps it from every command, sandboxed or not."""
        return bool(self._denied and self._denied.for_name("env", name))

    def shows_hit(self, file: Path, searched: Path) -> bool:
        """Whether a permitted search of `searched` may show what it found in `file`."""
        if self.denies_reading(file):
            return False
        if file.is_relative_to(searched) and (file == searched or not self.policy.is_secret(file)):
            return True
        return self.mode == "full" or self._allows_path("read", file)

    @cached_property
    def _has_sandbox(self) -> bool:
        from toh_cli.tools.sandbox import sandbox_status

        return sandbox_status(self.policy.root)[0]

    @cached_property
    def _holds_home(self) -> bool:
        return holds_home(self.policy.root)

    async def _auto_would_allow(self, request: ApprovalRequest) -> bool:
        if self.mode != "ask" or self._holds_home or request.why or request.decision:
            return False
        if request.kind == "command":
            return await asyncio.to_thread(lambda: self._has_sandbox)
        return request.kind == "edit" and not self._concern("edit", Path(request.subject))

    def _question_for(self, request: ApprovalRequest) -> ApprovalRequest | None:
        """The question, with its reason and a rule to offer. None if the mode or a rule allows the call."""
        subject, why = request.subject, ""
        match request.kind:
            case "read" | "edit" as kind:
                if self._allows_path(kind, Path(subject)):
                    return None
                why = self._concern(kind, Path(subject))
                rule = rule_for_path(kind, Path(subject), self.policy.root)
            case "command":
                if self._has_rule("command", subject):
                    return None
                violations = list(self._command_judge().violations(subject, self._rules_for("command")))
                if not violations:
                    return None
                why = next((reason for reason, _ in violations if reason), "")
                rules = {rule for _, rule in violations}
                is_routine = subject.isprintable() and all(rule.endswith(" *") for rule in rules)
                rule = rules.pop() if len(rules) == 1 else f"bash:{subject}" if is_routine else ""
            case "fetch":
                if subject in self.trusted_urls or self._has_rule("fetch", subject):
                    return None
                rule = rule_for_url(subject)
            case _:
                if self._has_rule("mcp", request.tool):
                    return None
                rule = f"mcp:{request.tool}"
        return replace(request, why=request.why or why, rule=rule)

    def _has_rule(self, kind: str, subject: str) -> bool:
        return any(rule.covers(subject) for rule in self._rules_for(kind))

    def _rules_for(self, *kinds: str) -> list[Rule]:
        sources = () if self.mode == "read-only" else self._allow.values()
        return [rule for rules in sources for rule in rules if rule.kind in kinds]

    def _concern(self, kind: str, path: Path) -> str:
        return self.policy.read_concern(path) if kind == "read" else self.policy.edit_concern(path)

    def _allows_path(self, kind: str, path: Path) -> bool:
        if not self._concern(kind, path) and (kind == "read" or self.effective_mode == "auto"):
            return True
        if kind == "edit" and self.effective_mode == "ask" and self.policy.is_scratch(path):
            return True
        rules, names = self._rules_for(kind, "edit"), self.policy.names_of(path)
        return any(rule.covers_path(name, self.policy) for rule in rules for name in names)

    def _command_judge(self, *, sandboxed: bool = False) -> CommandJudge:
        from toh_cli.tools.permissions.commands import CommandJudge

        return CommandJudge(self.policy, self.denies_reading, self._allows_path, sandboxed)

    def _as_deny_rules(self, rules: list[tuple[Rule, Path]]) -> DenyRules:
        from toh_cli.tools.permissions.deny import DenyRules

        return DenyRules(rules, self.policy)

    async def _ask(self, question: ApprovalRequest, emit: Emit) -> ApprovalResponse:
        if not self._approve:
            return ApprovalResponse(allow=False)
        emit(ApprovalRequested(question))
        response = await self._approve(question)
        if response.allow and response.mode:
            self.mode = response.mode
        if response.allow and response.rule:
            await self.add_rule(response.rule, emit, save=response.save)
        return response


def _describe_rules(heading: str, rules: Iterable[RuleInfo], effect: str) -> list[str]:
    listed = ", ".join(dict.fromkeys(rule.text for rule in rules if rule.effect == effect))
    if len(listed) > _MAX_DESCRIBED_LENGTH:
        listed = listed[:_MAX_DESCRIBED_LENGTH].rpartition(", ")[0] + " and more"
    return [f"{heading}: {listed}."] if listed else []
