"""Every expected failure, and the table that decides its code, exit status and retry."""

from __future__ import annotations

import sys
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.messages import Usage
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import one_line, well_formed

Reason = Literal[
    "INVALID_REQUEST",
    "CONTEXT_WINDOW_EXCEEDED",
    "CONTENT_FILTER",
    "PROVIDER_PROTOCOL_MISMATCH",
    "PROVIDER_UNSUPPORTED_CAPABILITY",
    "HTTP",
    "STORAGE",
    "SESSION_BUSY",
    "CATALOG_REFRESH_FAILED",
    "INTERNAL",
    "USAGE",
    "CONFIG",
    "PROVIDER_BASE_URL_INVALID",
    "UNSUPPORTED_REASONING_EFFORT",
    "UNSUPPORTED_CONTENT",
    "NO_MODEL",
    "PROVIDER_NOT_FOUND",
    "PROVIDER_DISABLED",
    "PROVIDER_MODEL_NOT_FOUND",
    "MISSING_CREDENTIAL",
    "AUTH",
    "INVALID_CREDENTIAL",
    "SIGN_IN_FAILED",
    "QUOTA",
    "RATE_LIMIT",
    "SERVER",
    "EMPTY_RESPONSE",
    "INSUFFICIENT_SYSTEM_RESOURCE",
    "TRANSPORT",
    "TIMEOUT",
    "STREAM_CLOSED",
    "MALFORMED_RESPONSE",
    "MAX_TOKENS",
    "MAX_STEPS",
    "MAX_COST",
    "STUCK",
    "SCHEMA_MISMATCH",
    "PERMISSION_DENIED",
    "CHECK_FAILED",
    "ABORTED",
]


class ErrorKind(Struct, frozen=True):
    code: str
    exit_status: int
    retried: bool = False


_REFUSED = ErrorKind("PROVIDER_ERROR", 1)
_LOCAL = ErrorKind("LOCAL_ERROR", 1)
_INVALID = ErrorKind("INVALID_INPUT", 2)
_UNCONFIGURED = ErrorKind("MODEL_NOT_CONFIGURED", 2)
_UNAUTHORIZED = ErrorKind("PROVIDER_UNAUTHORIZED", 3)
_UNAVAILABLE = ErrorKind("PROVIDER_ERROR", 5, retried=True)
_BROKEN_STREAM = ErrorKind("STREAM_FAILED", 5, retried=True)
_INCOMPLETE = ErrorKind("INCOMPLETE", 6)


class Command(Struct, frozen=True):
    """Something that the user can run, as each front end spells it."""

    shell: str  # A command, or a flag.
    chat: str = ""  # The slash command that does the same, if there is one.


class Hint(Struct, frozen=True):
    """What to do about an error. As a string, it is worded for the shell."""

    advice: str = ""  # Worded the same in every front end.
    suggestion: str = ""  # A sentence with `{}` for `command`. A screen that offers the action omits it.
    command: Command = Command("")

    def __str__(self) -> str:
        shell = self.command.shell
        return self._format(f"`{shell}`" if shell.startswith("toh ") else shell)

    def for_chat(self) -> str:
        return self._format(self.command.chat) if self.command.chat else str(self)

    def after(self, advice: str) -> Hint:
        """This hint, with one more sentence in front."""
        return replace(self, advice=f"{advice} {self.advice}".strip())

    def _format(self, command: str) -> str:
        return f"{self.advice} {self.suggestion.replace('{}', command)}".strip()


def suggest(suggestion: str, shell: str, chat: str = "") -> Hint:
    """A hint that is one sentence about a command."""
    return Hint("", suggestion, Command(shell, chat))


def login_command(provider: str = "", *, account: bool = False) -> Command:
    return Command(
        f"toh login {provider}{' --account' if account else ''}".strip(), f"/login {provider}".strip()
    )


CONTINUE = Command('toh -c "continue"', 'the prompt "continue"')
LIST_MODELS = suggest("{} lists the models that you can use.", "toh models", "/model")
_DEBUG = Command("--debug")
USE_UTF8 = "Set LC_ALL to a UTF-8 locale, such as C.UTF-8."
_TRY_LATER = "Try again later, or choose another model."
_TOP_UP = "Top up the account, wait for its quota to reset, or choose another provider."
_ALLOW_IT = suggest("Allow it with {}, or run toh on a terminal.", "--allow or --mode")
_CONTINUE_HINT = Hint("", "Carry on with {}.", CONTINUE)
_REPORT_BUG = Hint("This is a bug in toh.", "Run it again with {} and report what it prints.", _DEBUG)
_CHECK_REQUEST = Hint("Check the model and its options.", "{} shows what was asked for.", _DEBUG)
_NEW_SESSION = "Start a new session, or choose a model with a larger context window."
_CHOOSE_API = suggest("Choose the wire API with {}.", "toh providers edit NAME --api API")
_LIST_LEVELS = suggest("{} lists each model's thinking levels.", "toh models", "/model")
_ADD_PROVIDER = suggest("Check the name, or add it with {}.", "toh providers add", "/providers")
_ENABLE_PROVIDER = suggest("Turn it on with {}.", "toh providers enable NAME", "/providers")
_STORE_KEY = Hint("", "Store a key with {}.", login_command())
_SIGN_IN_AGAIN = Hint("", "Sign in again with {}.", login_command("PROVIDER", account=True))

_MAX_QUOTE_LENGTH = 600

# The hint is the default, for an error that is raised without one.
REASONS: dict[Reason, tuple[ErrorKind, Hint | str]] = {
    "INVALID_REQUEST": (_REFUSED, _CHECK_REQUEST),
    "CONTEXT_WINDOW_EXCEEDED": (_REFUSED, _NEW_SESSION),
    "CONTENT_FILTER": (_REFUSED, "Rephrase the request, or choose another model."),
    "PROVIDER_PROTOCOL_MISMATCH": (_REFUSED, _CHOOSE_API),
    "PROVIDER_UNSUPPORTED_CAPABILITY": (_REFUSED, "Choose another model, or turn the feature off."),
    "HTTP": (_REFUSED, suggest("Check the provider's URL with {}.", "toh providers test NAME", "/providers")),
    "STORAGE": (_LOCAL, "Free some disk space or fix the permissions, then try again."),
    "SESSION_BUSY": (_LOCAL, "Wait for the other toh to finish, or start a new session."),
    "CATALOG_REFRESH_FAILED": (_LOCAL, "The previous catalog is still in use. Try again later."),
    "INTERNAL": (_LOCAL, _REPORT_BUG),
    "USAGE": (_INVALID, suggest("See {}.", "toh --help", "/help")),
    "CONFIG": (_INVALID, suggest("Fix it with {}.", "toh config edit")),
    "PROVIDER_BASE_URL_INVALID": (_INVALID, "Give a URL such as https://llm.example.com/v1."),
    "UNSUPPORTED_REASONING_EFFORT": (_INVALID, _LIST_LEVELS),
    "UNSUPPORTED_CONTENT": (_INVALID, "Leave the attachment out, or choose a model that accepts it."),
    "NO_MODEL": (_UNCONFIGURED, suggest("Choose one with {}.", "toh models use PROVIDER/MODEL", "/model")),
    "PROVIDER_NOT_FOUND": (_UNCONFIGURED, _ADD_PROVIDER),
    "PROVIDER_DISABLED": (_UNCONFIGURED, _ENABLE_PROVIDER),
    "PROVIDER_MODEL_NOT_FOUND": (_UNCONFIGURED, LIST_MODELS),
    "MISSING_CREDENTIAL": (ErrorKind("PROVIDER_SECRET_MISSING", 3), _STORE_KEY),
    "AUTH": (_UNAUTHORIZED, Hint("", "Check the key, or store another with {}.", login_command())),
    "INVALID_CREDENTIAL": (_UNAUTHORIZED, "Copy the key again, without anything around it."),
    "SIGN_IN_FAILED": (_UNAUTHORIZED, _SIGN_IN_AGAIN),
    "QUOTA": (ErrorKind("PROVIDER_RATE_LIMITED", 4), _TOP_UP),
    "RATE_LIMIT": (ErrorKind("PROVIDER_RATE_LIMITED", 4, retried=True), _TRY_LATER),
    "SERVER": (_UNAVAILABLE, _TRY_LATER),
    "EMPTY_RESPONSE": (_UNAVAILABLE, _TRY_LATER),
    "INSUFFICIENT_SYSTEM_RESOURCE": (_UNAVAILABLE, _TRY_LATER),
    "TRANSPORT": (ErrorKind("NETWORK_ERROR", 5, retried=True), "Check the network and the provider's URL."),
    "TIMEOUT": (ErrorKind("TIMEOUT", 5, retried=True), "Try again, or raise the provider's idle_timeout."),
    "STREAM_CLOSED": (_BROKEN_STREAM, _TRY_LATER),
    "MALFORMED_RESPONSE": (_BROKEN_STREAM, _TRY_LATER),
    "MAX_TOKENS": (_INCOMPLETE, _CONTINUE_HINT.after("Raise --max-tokens to allow a longer reply.")),
    "MAX_STEPS": (_INCOMPLETE, _CONTINUE_HINT.after("Raise --max-steps to allow more.")),
    "MAX_COST": (_INCOMPLETE, _CONTINUE_HINT.after("Raise --max-cost to allow more.")),
    "STUCK": (_INCOMPLETE, "Tell the model what to do differently, or choose another model."),
    "SCHEMA_MISMATCH": (_INCOMPLETE, "Simplify the schema, or choose a stronger model."),
    "PERMISSION_DENIED": (_INCOMPLETE, _ALLOW_IT),
    "CHECK_FAILED": (_INCOMPLETE, _CONTINUE_HINT.after("The turn's changes are still in place.")),
    "ABORTED": (ErrorKind("ABORTED", 130), _CONTINUE_HINT),
}


class Failure(Struct, frozen=True):
    """An error as users and their scripts see it."""

    code: str
    reason: str
    message: str
    hint: str
    status: int | None = None
    request_id: str | None = None

    @property
    def exit_status(self) -> int:
        return next(kind for name, (kind, _) in REASONS.items() if self.reason.startswith(name)).exit_status


class TohError(Exception):
    """A failure with a known cause. `quote` is outside text, shown after the message as one short line."""

    def __init__(
        self,
        reason: Reason,
        message: str,
        hint: Hint | str | None = None,
        *,
        quote: str = "",
        status: int | None = None,
        request_id: str | None = None,
        retry_after: float | None = None,
        detail: str = "",
        is_final: bool = False,
    ) -> None:
        super().__init__()
        self.kind, default_hint = REASONS[reason]
        self.reason: Reason = reason
        self._message, self._quote = well_formed(message), quote
        self.hint = hint or default_hint
        self.detail = detail or self.message  # The provider's full text, to match known errors against.
        self.is_retried = self.kind.retried and not is_final
        self.status = status
        self.request_id = request_id
        self.retry_after = retry_after
        self.usage = Usage()  # The cost of a reply that was complete but unusable.

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"TohError({self.reason!r}, {self.message!r})"

    @property
    def message(self) -> str:
        return f"{self._message} {one_line(self._quote, _MAX_QUOTE_LENGTH)}" if self._quote else self._message

    @property
    def hint(self) -> Hint:
        return self._hint

    @hint.setter
    def hint(self, hint: Hint | str) -> None:
        self._hint = Hint(hint) if isinstance(hint, str) else hint

    @property
    def failure(self) -> Failure:
        reason = f"HTTP_{self.status}" if self.reason == "HTTP" else self.reason
        request_id = self.request_id and one_line(self.request_id, _MAX_QUOTE_LENGTH)
        hint = well_formed(str(self.hint))
        return Failure(self.kind.code, reason, self.message, hint, self.status, request_id)

    def redact(self, redactor: Redactor) -> Self:
        """Mask keys in all of its text. The quote is masked whole, before it is cut."""
        redact = redactor.redact
        self._message, self._quote, self.detail = map(redact, (self._message, self._quote, self.detail))
        self.hint = redactor.redact_content(self.hint)
        self.request_id = self.request_id and redact(self.request_id)
        return self


def unapproved_plan_error() -> TohError:
    message = "The check did not run, since no plan was approved."
    return TohError("CHECK_FAILED", message, "Approve a plan, or plan without a check.")


def explain(error: Exception) -> TohError:
    """The error to show for anything that reaches the top of a command or a turn."""
    match error:
        case TohError():
            return error
        case OSError(strerror=str(cause)):
            return TohError("STORAGE", f"{error.filename}: {cause}." if error.filename else f"{cause}.")
        case UnicodeEncodeError(encoding="utf-8"):
            hint = "Rename the file or folder, or type the argument again."
            return TohError("USAGE", "A name or an argument is not UTF-8 text.", hint)
        case UnicodeEncodeError() if sys.getfilesystemencoding() != "utf-8":
            message = f"The locale's encoding cannot hold {error.object[error.start]!a}."
            return TohError("CONFIG", message, USE_UTF8)
        case MemoryError():
            return TohError("INTERNAL", "toh ran out of memory.", "Give it more, or start a new session.")
        case _:
            return TohError("INTERNAL", f"{type(error).__name__}: {error}")


def explain_and_log(error: Exception, redactor: Redactor) -> TohError:
    """As `explain`, with keys masked. An unexpected error's traceback goes to the debug log."""
    if not isinstance(error, TohError):
        import logging
        import traceback

        logging.getLogger(__name__).debug("%s", redactor.redact("".join(traceback.format_exception(error))))
    explained = explain(error).redact(redactor)
    if explained is not error:
        explained.__cause__ = error
    return explained


class ToolError(Exception):
    """A tool call failed. The user sees `message`. The model also gets `advice`, on what to do instead."""

    def __init__(self, message: object = "", advice: str = "") -> None:
        super().__init__(message)
        self.message, self.advice = str(message), advice

    def __str__(self) -> str:
        return f"{self.message} {self.advice}" if self.advice else self.message


class ToolDenied(ToolError):
    """A tool call was not permitted."""
