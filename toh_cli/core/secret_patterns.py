"""How a secret is told from ordinary text: by the name that it is given, or by its own shape.

The patterns are compiled on first use, since a turn without tools needs none.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import unquote

Span = tuple[int, int]

_CREDENTIAL_WORD = (
    r"\w*(token|secret|password|passwd|passphrase|credential)|secrets|passwords|credentials|creds"
    r"|(api|access|secret|private|license|master|app|auth|ssh|account)?keys?"
    r"|(db|pg|ssh|smtp|admin|store|key|root|mail|ftp)?(pass|pwd|pw)|pat|psk|auth|authorization|cookie|salt|jwt"
    r"|pin|passcode|mnemonic"
)
_QUALIFIER = r"prod|production|dev|test|staging|live|local|old|new|value|base|b|hex|v"
# A name that ends in one of these says something about a credential, and does not hold it.
_DESCRIPTIVE_WORD = (
    r"(file|path|dir|folder|url|uri|host|port|domain|endpoint|sock|socket|id|name|user|username|email|arn"
    r"|type|mode|method|provider|backend|helper|store|source|command|cmd|header|prefix|format|algorithm|alias"
    r"|region|issuer|audience|scope|version|length|size|limit|ttl|timeout|second|minute|hour|day|expiry"
    r"|expire|expiration|enabled|disabled|required|ref|sha|commit|digest|hasher|cipher|curve)s?"
)
# A `STORAGE_KEY` may be a credential or the name of an entry, so it counts only with a value like a secret's.
_LOOKUP_KEY = r"(cache|index|sort|partition|primary|foreign|project|storage|object|idempotency|routing) key"
_NOT_CREDENTIALS = r"PWD|GIT_CONFIG_KEY_\d+|(\w+_)?(CACHE|SORT|PARTITION)_KEY"
_PASSWORD_SETTING = r"(?i)(password|;pwd|accountkey|accesskey)=\S"  # In a connection string, or options.
# In options or headers, but not in a list of paths such as `/opt/valkey:/nix/store/...`.
_TOKEN_SETTING = r"(?i)(?:token|key|secret|sig)(?:= ?|: |:(?!/))([\w%+/-]{16,})"
# Mixed case rules out hex digests, and a run of 16 rules out words joined by dashes.
_BARE_TOKEN = r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[A-Za-z\d]{16})[\w+/-]{20,}=*"
_SWITCH = r"(?i)\d{,3}|true|false|yes|no|on|off|none"
# What tutorials and local set-ups use in place of a password, and what such stand-ins are made of.
_STOCK_WORD = (
    "a|access|admin|an|api|app|auth|bar|basic|baz|change|changed|client|credential|credentials|database|"
    "db|default|demo|dev|development|docker|dummy|elastic|empty|example|fake|false|foo|goes|guest|here|"
    "hidden|in|is|it|jwt|key|local|localhost|login|mariadb|masked|me|minio|mongo|my|mysql|name|needed|neo|"
    "new|no|none|not|null|oauth|off|old|on|or|pass|passphrase|passwd|password|personal|placeholder|please|"
    "postgres|postgresql|private|prod|production|pw|pwd|rabbit|rabbitmq|random|real|redacted|redis|"
    "removed|replace|required|root|sample|secret|secure|set|some|string|super|test|testing|the|this|tiger|"
    "todo|token|true|undefined|unset|user|value|with|x|yes|your"
)
_PLACEHOLDER = (
    r"(your|(insert|enter|put|add)[_ -])[a-z_ -]*|[a-z_ -]*[_ -]here|mysecretpassword|x-oauth-basic"
    r"|[a-z_ -]*((change|replace)[_ -]?(me|this|it|in|with)|placeholder|example)[a-z_ -]*"
)
# `$NAME`, `${NAME}`, `$(command)`, `{{ name }}`, `<name>`, `%s`, `%NAME%`, `[name]` and the like.
_REFERENCE = (
    r"\$[A-Z_][A-Z_]*\d*|\$[a-z_]+|\$\d|\$\(.*|.*\$\{.*|.*\{\{.*|[\w-]*[#%]?\{[\w.()\[\]'\" !:]*\}[\w-]*"
    r"|<.*>|\[[\w -]*\]|%[sdv]|%\(\w+\)s|%[A-Z_]+%|[xX*.#_…•-]+|.*(\.\.\.|…)"
)
_EXAMPLE = (
    r"(?i)example|x{6}|0{10}|your[-_]?(api|key|token|secret|access|pass|personal)|placeholder"
    r"|^(dXNlcm5hbWU6cGFzc3dvcmQ|QWxhZGRpbjpvcGVuIHNlc2FtZQ)=*$"  # `username:password`, and RFC 7617's login.
)

# Each token begins with fixed text, which is far quicker to look for than the pattern is.
_TOKENS = {
    **dict.fromkeys(("ghp_", "gho_", "ghu_", "ghs_", "ghr_"), r"[A-Za-z0-9]{30,}"),
    "github_pat_": r"\w{30,}",
    "glpat-": r"[\w-]{20,}",
    "sk-": r"(?=[\w-]{0,40}?[A-Za-z0-9]{16})(?=[\w-]{0,60}?[A-Z\d])[\w-]{20,}",
    "sk_live_": r"[A-Za-z0-9]{20,}",
    "rk_live_": r"[A-Za-z0-9]{20,}",
    "whsec_": r"[A-Za-z0-9+/]{24,}",
    "xox": r"[abeprs]-\d+-[A-Za-z0-9-]{10,}",
    "xapp-": r"\d-[A-Za-z0-9-]{20,}",
    "hooks.slack.com/services/": r"T\w+/B\w+/\w{20,}",
    "discord.com/api/webhooks/": r"\d+/[\w-]{40,}",
    "AKIA": r"[A-Z0-9]{16}(?![\w+/])",
    "ASIA": r"[A-Z0-9]{16}(?![\w+/])",
    "AIza": r"[\w-]{35}(?![\w+/])",
    "GOCSPX-": r"[\w-]{24,}",
    "ya29.": r"[\w.-]{30,}",
    "npm_": r"[A-Za-z0-9]{36,}",
    "pypi-Ag": r"[\w-]{40,}",
    "hf_": r"[A-Za-z0-9]{30,}",
    "gsk_": r"[A-Za-z0-9]{40,}",
    "xai-": r"[A-Za-z0-9]{40,}",
    "SG.": r"[\w-]{20,}\.[\w-]{40,}",
    "dop_v1_": r"[0-9a-f]{64}",
    "shpat_": r"[0-9a-f]{32}",
    "dckr_pat_": r"[\w-]{24,}",
    "hvs.": r"[\w-]{24,}",
    "AGE-SECRET-KEY-1": r"[A-Z0-9]{50,}",
    # A JSON Web Token, but not the one that jwt.io shows.
    "eyJ": r"[\w-]{8,500}+\.(?!eyJzdWIiOiIxMjM0NTY3ODkw)eyJ[\w-]{8,}+\.[\w-]{16,}",
}
_MIN_TOKEN_LENGTH = 17
_WORD_SHAPE = b"".join(
    b"w" if byte.isalnum() or byte in b"_-+/." else b" " for byte in map(int.to_bytes, range(256))
)
_URL_LOGIN = r"""://([^\s/:@"'`<>]{0,200}+)(?::([^\s/"'`<>]{1,500}|[^\s@"'`<>]{1,200}))?@(?=[\w\[$<{%])"""
_PORT_AND_PATH = r"(\d*|[A-Z]+|[$<{].*?)/"  # As in `host:8080/a@b`, which has no password.
_URL_PARAMETER = r"""[?&;](?i:(password|passwd|pwd)|\w*token|\w*secret|api_?key|sig)=([^\s&;#"'`<>\\)]+)"""
_AUTHORIZATION = r"""(?i)authorization["']?\s?[:=]\s?["']?(?:basic|bearer|token) ([\w+/.=~-]{20,})"""

PUBLIC_BLOCK = (
    r"-----BEGIN ([A-Z ]*(CERTIFICATE|PUBLIC KEY|X509 CRL)[A-Z ]*)-----"
    r"(?:[^-]++|-(?!----[BE]))*+-----END \1-----"
)
# The header and claims of a JSON Web Token. They are no use alone, and other tokens have them too.
JWT_START = r"(?<![\w-])eyJ[\w-]++\.eyJ[\w-]++\.(?=[\w-]{16})"
_NPM_SWITCH = r'(?m)^[^\s=]+ ?= ?"?(\$\{\w+\??\}|true|false)"?$'
_NPM_LOGIN = r"(?im)auth|pass|token|key|secret|otp|://\S*(@|/[\w-]{16})|^(?![#;]|$|[@a-z][\w:\[\]-]* ?=)"
# A string in a Helm template's action could be a password, unless it follows one of these words.
_HELM_ACTION = (
    r'\{\{(?![^{}]*\bdefault +")'
    r'(?:-? ?/\*|[^"`{}]*?\b(?:include|template|define|required|fail|if)\b|[^"`{}]*+\})[^{}]*+\}\}?'
)
_HELM_METADATA = r"(?m)^(?:(?:apiVersion|kind|type):.*|metadata:\n(?:(?: .*)?\n)*)"
_HELM_BLANK = r"""(?:(?: *+[\w./-]++:)?+[ "'|>-]*+\n)*+"""
_KEY_MARKER = r"-----?\s?(BEGIN|END) [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?\s?-----?|Private-Lines: \d+"
_KEY_HEADER = r"(Proc-Type|DEK-Info|Version|Comment): .*"
_KEY_LINE_BREAK = r"\n|\\+n"
_BASE64 = r"(?:[A-Za-z0-9+/=]|\\/)+"
_MAX_KEY_LENGTH = 32_000  # With a prefix on each line.


@lru_cache(maxsize=4096)
def name_words(name: str) -> tuple[str, ...]:
    """The words of `API_KEY_2`, `apiKey` or `api-key`, in lower case and without numbers."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


def is_credential_name(name: str) -> bool:
    words = [word for word in name_words(name) if not re.fullmatch(_QUALIFIER, word)]
    return bool(words) and "public" not in words[-2:] and bool(re.fullmatch(_CREDENTIAL_WORD, words[-1]))


def names_credential(name: str, value: str) -> bool:
    """Only the value tells a name such as `TOKEN_GITHUB` from one such as `TOKEN_ENCODING`."""
    words = name_words(name)
    if is_credential_name(name) and not re.fullmatch(_LOOKUP_KEY, " ".join(words[-2:])):
        return True
    if not any(re.fullmatch(f"{_CREDENTIAL_WORD}|tokens", word) for word in words) or "public" in words[-2:]:
        return False
    if re.fullmatch(_DESCRIPTIVE_WORD, words[-1]) and words[-2:] != ("secret", "id"):
        return False
    return looks_random(value) or bool(re.fullmatch(r"(?=.*\d)[A-Za-z][^\s_./:,-]{7,}", value))


@lru_cache(maxsize=1024)  # Each sandboxed command asks about the whole environment.
def is_credential_variable(name: str, value: str) -> bool:
    """Whether an environment variable holds a credential, by its name or by the shape of its value."""
    if any(shaped_secrets(value)) or re.search(_PASSWORD_SETTING, value):
        return True
    if "WEBHOOK" in name and looks_random(value):  # Such a URL is all that it takes to post.
        return True
    if any(map(looks_random, re.findall(_TOKEN_SETTING, value))):
        return True
    if not (names_credential(name, value) or _is_bare_token(name, value)):
        return False
    return not (
        re.fullmatch(_NOT_CREDENTIALS, name) or re.fullmatch(_SWITCH, value.strip()) or is_path(value)
    )


def _is_bare_token(name: str, value: str) -> bool:
    """Whether it is a token under a name that does not say so, such as `BW_SESSION`."""
    if not (re.fullmatch(_BARE_TOKEN, value) and looks_random(value)):
        return False
    words = " ".join(name_words(name))
    return not re.search(rf"public|publishable|\b(branch|address|{_DESCRIPTIVE_WORD})$", words)


def looks_random(text: str) -> bool:
    """Whether a long stretch switches between digits, capitals and small letters more often than names do."""
    for run in re.findall(r"[A-Za-z0-9]{12,}", text):
        pieces = random_pieces(run)
        digits = sum(piece.isdigit() for piece in pieces)
        if len(run) < len(pieces) * (5 if digits > 2 else 3.2):
            return True
    return False


def random_pieces(text: str) -> list[str]:
    return re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", text)


def is_stand_in(value: str) -> bool:
    """Whether `value` refers to a secret, or holds its place, without being one."""
    if re.fullmatch(_REFERENCE, value):
        return True
    if looks_random(value):
        return bool(re.search(_EXAMPLE, value))
    return re.fullmatch(f"{_STOCK_WORD}|{_PLACEHOLDER}", value.lower()) is not None


def is_commonplace(value: str) -> bool:
    """Whether it is a password such as `mysecret` or `root-pass`, which examples and tests use too."""
    return re.fullmatch(f"(({_STOCK_WORD})[_ .#-]?){{1,3}}", value.lower()) is not None and len(value) < 15


def is_path(value: str) -> bool:
    """Base64 can begin with a slash too."""
    if not re.fullmatch(
        r"(~|\.\.?|\$HOME|[A-Za-z]:)?[/\\][\w./\\@ -]*|[\w./-]+\.(json|pem|key|p8|p12|txt|tfstate)", value
    ):
        return False
    return not looks_random(value.replace("/", "")) or "." in value or os.path.exists(value)


def holds_no_secret(name: str, text: str) -> bool:
    """Whether it is only certificates, npm's settings without a login, or a Helm template with no value."""
    if name.endswith(".pem"):
        return bool(text) and not re.sub(PUBLIC_BLOCK, "", text).strip()
    if looks_random(text) or any(shaped_secrets(text)):
        return False
    if name == ".npmrc":
        return not re.search(_NPM_LOGIN, re.sub(_NPM_SWITCH, "", text))
    literal = re.sub(_HELM_METADATA, "", re.sub(_HELM_ACTION, "", f"{text}\n"))
    return "{{" in text and bool(re.fullmatch(_HELM_BLANK, literal))


def shaped_secrets(text: str) -> Iterator[Span]:
    """Where `text` holds a well-known kind of token, a password in a URL, or part of a private key."""
    long_words = _long_words(text)
    for prefix, rest in _TOKENS.items():
        if prefix in long_words:
            for match in re.finditer(re.escape(prefix) + rest, text):
                if _starts_word(text, match.start()) and not re.search(_EXAMPLE, match[0]):
                    yield match.span()
    if "://" in text:
        yield from _url_passwords(text)
    if "uthorization" in text or "UTHORIZATION" in text:
        headers = re.finditer(_AUTHORIZATION, text)
        yield from (
            match.span(1) for match in headers if looks_random(match[1]) and not is_stand_in(match[1])
        )
    yield from private_key_lines(text)


def _long_words(text: str) -> str:
    """Those that are long enough to be a token. Searching only them makes masking three times as fast."""
    data = text.encode(errors="replace")
    shape, words, end = data.translate(_WORD_SHAPE) + b" ", [], 0
    while (start := shape.find(b"w" * _MIN_TOKEN_LENGTH, end)) >= 0:
        end = shape.find(b" ", start)
        words.append(data[start:end])
    return b" ".join(words).decode()


def _starts_word(text: str, start: int) -> bool:
    before = text[max(0, start - 3) : start]
    return not re.search(r"[A-Za-z0-9]\Z", before) or bool(re.search(r"(\\[nrt]|%[0-9A-F]{2})\Z", before))


def _url_passwords(text: str) -> Iterator[Span]:
    for match in re.finditer(_URL_LOGIN, text) if "@" in text else ():
        user, password = match[1], match[2] or ""
        is_trivial = len(password) < 3 or password == user
        if is_trivial or is_stand_in(password) or is_commonplace(unquote(password)):
            if len(user) >= 20 and looks_random(user) and not is_stand_in(user):  # A token as the user.
                yield match.span(1)
        elif not re.match(_PORT_AND_PATH, password):
            yield match.span(2)
    urls = (url.span() for url in re.finditer(r"://\S+", text) if "=" in url[0])
    for match in (match for span in urls for match in re.compile(_URL_PARAMETER).finditer(text, *span)):
        is_secret = not match[2].isalpha() if match[1] else len(match[2]) >= 16 and looks_random(match[2])
        if is_secret and not is_stand_in(match[2]):
            yield match.span(2)


def private_key_lines(text: str) -> Iterator[Span]:
    """The base64 after a key's first line and before its last, whatever stands around it on each line."""
    if "PRIVATE KEY" not in text and "Private-Lines" not in text:
        return
    markers = list(re.finditer(_KEY_MARKER, text))
    for before, marker, after in zip([None, *markers], markers, [*markers[1:], None], strict=False):
        if marker[1] != "END":
            end = min(after.start() if after else len(text), marker.end() + _MAX_KEY_LENGTH)
            yield from _key_body(text, _lines(text, marker.end(), end))
        elif not before or before[1] == "END":  # The start of this key is not in the text.
            start = max(before.end() if before else 0, marker.start() - _MAX_KEY_LENGTH)
            yield from _key_body(text, _lines(text, start, marker.start())[::-1], backwards=True)


def _lines(text: str, start: int, end: int) -> list[Span]:
    """In a JSON string or in source code, a line ends with a written `\\n`."""
    breaks = list(re.compile(_KEY_LINE_BREAK).finditer(text, start, end))
    return list(zip([start, *(b.end() for b in breaks)], [*(b.start() for b in breaks), end], strict=True))


def _key_body(text: str, lines: list[Span], *, backwards: bool = False) -> Iterator[Span]:
    """Full lines are told by their length. The short last line is the one that comes next to them."""
    base64, short, gap, has_begun = re.compile(_BASE64), None, 0, False
    for start, end in lines:
        if "-----BEGIN" in text[start:end] and not backwards:  # Of a certificate.
            return
        runs = [run for run in base64.finditer(text, start, end) if run[0] not in ("+", "r")]
        # The `+` that a diff puts before a line is left in view.
        spans = [(run.start() + (run.start() == start and run[0][0] == "+"), run.end()) for run in runs]
        full = [n for n, run in enumerate(runs) if _is_key_line(run[0])]
        tail = spans[-1] if runs and _is_key_tail(runs[-1][0]) else None
        if full:
            yield from spans[full[0] :] if len(full) > 1 else [spans[full[0]]]  # Spaces may join the lines.
            yield from [short] if short else ()
            short, gap, has_begun = None, 0, True
        elif tail and has_begun and not backwards:
            yield tail
            return
        elif tail and backwards and not has_begun and not short:
            short = tail
        elif not re.search(_KEY_HEADER, text[start:end]) and (gap := gap + 1) > 3:
            return


def _is_key_line(run: str) -> bool:
    is_full = len(run) >= 60 and run.count("/") < 3 and bool(run.strip("=xX"))
    return is_full or (len(run) >= 20 and looks_random(run))


def _is_key_tail(run: str) -> bool:
    return len(run.removeprefix("+")) >= 4 and not (run.isdigit() or (run.isalpha() and run[1:].islower()))
