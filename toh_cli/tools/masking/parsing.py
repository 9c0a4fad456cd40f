"""Which values in a secret file are the secrets.

One loose grammar reads every format, since a parser would give up on a broken file or on a part of a diff.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote

from msgspec import Struct

from toh_cli.core import secret_patterns as patterns

_MIN_LENGTH = 6
_MIN_WORDS_LENGTH = 15  # Letters alone, or digits alone, are too likely to mean something else below this.

_ASSIGNMENT = r"""(?<![\w.-])([\w.-]{1,100}+)\\?["']?[^\S\n]*(?::=|=>|=(?!=)|:(?!//))[^\S\n]*"""
_VALUE = r"""(?x)
      (?P<fence>\"{3}|'{3}) (?P<fenced>(?s:.{,20000}?)) (?P=fence)
    | \\" (?P<nested>[^"\n]*?) \\"
    | " (?P<double>(?s:[^"\\]|\\.){,20000}+) "
    | (?P<quote>['`]) (?P<single>(?s:'\\''|''|(?!(?P=quote)).){,20000}+) (?P=quote)
    | <<-?(?P<tag>\w+)\n (?P<heredoc>(?s:.{,20000}?)) \n[ \t]*(?P=tag)
    | (?:[|>][-+\d]*)?\n (?P<block>(?P<indent>[ \t]+)\S.* (?:\n(?P=indent).*){,200})
    | \[ (?P<list>\s*["'][^\]]{,20000}) \]
    | (?P<bare>[^\s{].{,500})
"""
_NETRC_PASSWORD = r"""(?<!\S)(password)\s+(?:"([^"\n]+)"|([^\s=:]\S*))"""
_PGPASS_PASSWORD = r"(?m)^[^:\s#]+:(?:\d+|\*):[^:\n]+:([^:\n]+):(.+)"
# The `key` of a tag or a taint is a name.
_KEY_OF_TAG = r'(?i)(?<![\w.-])key(?="? *[=:] *"[^"\n]*",?\s*"?(value|effect|operator|propagate_at_launch)\b)'
_XML_ELEMENT = r"<([\w.-]+)>([^<\n]+)</"
# Without quotes these are code: `var.token`, `environ["TOKEN"]`, `read_token()`, `!vault`.
_EXPRESSION = (
    r"""[A-Za-z_][\w.]*[(\[](["'].*|[\w.]{3,})?[)\]]|(var|local|data|module|process|env)\.[\w.]+|![a-z]+ .*"""
    r"|.* \.Values\..*"
)
# A table, an inline table or a YAML mapping, whose name may be all that says what its values are.
_GROUPS = (
    r"(?m)^\[([\w.-]+)\]\n((?:(?!\[).*\n?){,100})",
    r"""(?<![\w.-])([\w.-]{1,100}+)"? ?[=:] ?\{([^{}]{,5000}+)\}""",
    r"(?m)^([\w.-]+):\n((?:[ \t].*\n?){,100})",
)
_IDENTIFIER_WORDS = ("id", "ids", "arn", "sha", "commit", "digest", "version", "name", "host", "fingerprint")
_LOGIN_NAME = r"(?i)(^|[_.-])(user(name)?|db(_name)?|database)$"
_TOKEN = r"[\w+/~-]{16,}={,2}"
_BETWEEN_TOKENS = rf"""\\+n|(://|@)[\w.-]+(/|(?=[\s"']|:\d))|://|{patterns.JWT_START}"""
_UUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_PASSWORD_LIKE = r"(?!#[\da-fA-F]+$)(?=.*[A-Za-z])(?=.*\d)(?=.*[!#$%^&*])[^\s/:,]{8,100}"


class SecretValue(Struct, frozen=True):
    text: str
    # Set for a word or a number, which is a secret only where it follows this name.
    only_after: str = ""


def decode(data: bytes) -> str:
    """A file's text with plain line breaks. Empty if it is binary."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    return "" if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")


def values_in_secret_file(text: str) -> set[SecretValue]:
    text = re.sub(_KEY_OF_TAG, "tag", re.sub(patterns.PUBLIC_BLOCK, "", text))
    found, ordinary = set(_shaped_values(text)), set()
    tokens = set(re.findall(_TOKEN, re.sub(_BETWEEN_TOKENS, " ", text)))
    assignments = {*_assignments(text), *_grouped_assignments(text)}
    # A local database's password is often its name, which is the project's and all over the source.
    logins = {value for name, value in assignments if re.search(_LOGIN_NAME, name)}
    for name, value in assignments:
        ordinary.add(name)
        if value in logins and not patterns.looks_random(value):
            continue
        if patterns.names_credential(name, value):
            tokens.discard(value)
            found.update(_values_of_credential(name, value))
        elif set(patterns.name_words(name)[-1:]) & set(_IDENTIFIER_WORDS) or patterns.is_path(value):
            ordinary.update(re.findall(_TOKEN, value) if "\n" not in value else ())
        elif re.fullmatch(_PASSWORD_LIKE, value):
            found.update(_values_of_credential("", value))
    for user, password in re.findall(_PGPASS_PASSWORD, text):
        found.update(_values_of_credential(user, re.sub(r"\\(.)", r"\1", password)))
    if len(lines := re.findall(r"(?m)^[^#\n].*", text)) == 1 and not re.search(r"=[^=]|: |\s\S", lines[0]):
        found.update(_values_of_credential("", lines[0]))  # The file holds nothing but a token.
    # Whatever its name, and in a comment too, a random string in such a file is taken for a secret.
    for token in tokens:
        is_random = patterns.looks_random(token) or re.fullmatch(_UUID, token)
        if is_random and ordinary.isdisjoint((token, token.removesuffix("="))):
            found.update(_values_of_credential("", token))
    return found


def _values_of_credential(name: str, value: str) -> Iterator[SecretValue]:
    """Each line is a value of its own, since `read`, `grep` and diffs put something before every line."""
    yield from _shaped_values(value)
    if re.search(r'-----BEGIN|://|^\s*\{\s*"', value):  # Only parts of a key, a URL or JSON are secret.
        return
    for line in value.split("\n"):
        line = re.sub(r"(?i)^(bearer|basic|token) ", "", line.strip())
        if (
            len(line) < 4
            or line.lower() in name.lower()
            or patterns.is_stand_in(line)
            or patterns.is_path(line)
        ):
            continue
        if _is_distinctive(line):
            yield from _spellings(line)
        elif name.lower() not in ("", "key"):
            yield SecretValue(line, only_after=name)


def values_of_variable(name: str, value: str) -> set[SecretValue]:
    """In a variable such as `DATABASE_URL`, only a part is secret."""
    whole = set(_values_of_credential(name, value) if patterns.names_credential(name, value) else ())
    return whole if whole and re.fullmatch(r"[\w-]+", value) else whole | values_in_secret_file(f"_= {value}")


def random_credentials(text: str) -> set[SecretValue]:
    """For text that may or may not come from a secret file."""
    pairs = (pair for pair in _assignments(text) if patterns.is_credential_name(pair[0]))
    return {
        value for pair in pairs if patterns.looks_random(pair[1]) for value in _values_of_credential(*pair)
    }


def variable_names(text: str) -> set[str]:
    """The credential-like variables that a secret file sets."""
    return set(filter(patterns.is_credential_name, re.findall(r"\b([A-Z][A-Z\d_]{,100}) ?=", text)))


def credentials_in_settings(data: bytes) -> set[SecretValue]:
    """Where a remote's URL, a header or a variable can hold one."""
    text = decode(data)
    return {*_shaped_values(text), *random_credentials(text)}


def token_values(text: str) -> set[SecretValue]:
    """For an ordinary file, where a password that is not random is likely to be an example."""
    return {value for value in _shaped_values(text) if patterns.looks_random(value.text)}


def private_key_values(text: str) -> set[SecretValue]:
    lines = (text[start:end] for start, end in patterns.private_key_lines(text))
    return {value for line in lines if len(line) >= _MIN_LENGTH for value in _spellings(line)}


def _shaped_values(text: str) -> Iterator[SecretValue]:
    for start, end in patterns.shaped_secrets(text):
        for value in filter(_is_distinctive, {text[start:end], unquote(text[start:end])}):
            yield from _spellings(value)


def _is_distinctive(value: str) -> bool:
    """Whether `value` would hardly turn up in other text by chance."""
    if len(value) < _MIN_LENGTH or patterns.is_commonplace(value.rstrip("0123456789")):
        return False
    if re.fullmatch(
        r"(?:[A-Z]?[a-z]++|[A-Z]++)(?:[ ._-]?[A-Z]?[a-z]++|[ ._-][A-Z]++){,2}|[\d.]+[a-z]?", value
    ):
        return len(value) >= _MIN_WORDS_LENGTH
    return True


def _spellings(value: str) -> Iterator[SecretValue]:
    """As it is, and as JSON, Python, HTML, a URL and a shell write it."""
    if re.fullmatch(r"(?a)[\w.-]+", value):  # None of them escapes these.
        return iter([SecretValue(value)])
    import html

    data = value.encode(errors="replace")
    shell = (value.replace("'", "'\\''"), re.sub(r'([$"`\\])', r"\\\1", value))
    in_code = (json.dumps(value)[1:-1], repr(value)[1:-1], repr(data)[2:-1], html.escape(value))
    in_urls = (quote_plus(data), *(quote(data, safe) for safe in ("", "/", "!'()*")))
    return map(SecretValue, {value, value.replace("\\/", "/"), *shell, *in_code, *in_urls})


def _assignments(text: str) -> Iterator[tuple[str, str]]:
    """Each name with each way to read its value. One assignment can lie inside another's value."""
    value_pattern = re.compile(_VALUE)
    for assignment in re.finditer(_ASSIGNMENT, text):
        if (match := value_pattern.match(text, assignment.end())) and (kind := match.lastgroup):
            yield from ((assignment[1], value) for value in _readings(kind, match[kind]))
    for name, quoted, bare in re.findall(_NETRC_PASSWORD, re.sub(r"(?m)^\s*#.*", "", text)):
        yield name, quoted or bare
    yield from re.findall(_XML_ELEMENT, text)


def _grouped_assignments(text: str) -> Iterator[tuple[str, str]]:
    for group, body in (found for pattern in _GROUPS for found in re.findall(pattern, text)):
        if patterns.is_credential_name(group.removesuffix("s")):
            yield from ((f"{group}.{name}", value) for name, value in _assignments(body))


def _readings(kind: str, value: str) -> Iterator[str]:
    """Programs disagree on escapes and on where a value ends."""
    match kind:
        case "bare":
            value = re.sub(r"\s+(#|//|;).*|[\s,\\]+$", "", value)
            if not re.fullmatch(_EXPRESSION, value) or patterns.looks_random(value):
                yield value
                yield from re.findall(r"\$\{\w+:-(.+)\}", value)
                first = re.split(r"""[;,}"]|\s+(?=\w+=)""", value)[0]  # Another assignment may follow.
                yield from [first] if len(first) >= _MIN_LENGTH else ()
        case "list":
            yield from (item for _, item in re.findall(r"""(["'])(.+?)\1""", value))
        case "block":  # Those of its lines that are assignments are judged by their own names.
            lines = (line.strip().removeprefix("- ") for line in value.split("\n"))
            yield from (
                line.strip("\"'") for line in lines if not re.match(r"#|[\w.-]+(:( |$)| ?=[^=])", line)
            )
        case "single":
            yield from (value, value.replace("'\\''", "'").replace("''", "'"))
        case _:
            yield from (value, re.sub(r"\\([^nrtu])", r"\1", value))
            with suppress(ValueError):
                yield json.loads(f'"{value}"', strict=False)
