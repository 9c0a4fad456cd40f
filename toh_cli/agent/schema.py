"""Answers that must be a JSON value of a given shape."""

from __future__ import annotations

import itertools
import json
import re
from pathlib import Path
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from toh_cli.agent.loop import MAX_CORRECTIONS
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.core.errors import TohError, suggest
from toh_cli.core.messages import AssistantMessage, Json, Note, UserMessage
from toh_cli.core.text import one_line

_FENCED = re.compile(r"```[^\n`]*\n(.*)```", re.DOTALL)
_MAX_PROBLEMS = 5
_MAX_PROBLEM_LENGTH = 200
_ANNOTATIONS = frozenset({"$schema", "$id", "$comment", "title", "description", "default", "examples"})
_INSTRUCTION = "Your final message must be only a JSON value that matches this JSON Schema:"
_HINT = suggest("{} takes a file that holds one self-contained JSON Schema object.", "--schema")


class SchemaCheck(Hooks):
    """Asks for an answer of the schema's shape, and sends one that misses it back to the model."""

    runs_in_subagents = False
    hint = ""  # A subclass with a schema of its own replaces the hint for a mismatch.

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._corrections = 0

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> UserMessage | None:
        turn.schema = self._schema.document
        return UserMessage((*prompt.content, self._schema.note)) if prompt.content else None

    async def before_stop(self, turn: TurnContext, answer: AssistantMessage) -> str | None:
        try:
            turn.data = turn.redactor.redact_content(self._schema.validate(answer.text))
        except TohError as mismatch:
            self._corrections += 1
            if self._corrections > MAX_CORRECTIONS:
                mismatch.hint = self.hint or mismatch.hint
                raise
            return f"{mismatch.message} Reply with the corrected JSON alone."
        return None


class Schema:
    """A JSON Schema, checked in full up front so that a fault in it costs no request."""

    def __init__(self, document: Json) -> None:
        draft = document.get("$schema", "")
        if not isinstance(draft, str):
            raise ValueError("$schema must be a URL")
        self.document = document
        self._validator_class = kind = validator_for(document, default=Draft202012Validator)
        kind.check_schema(document)
        if (keywords := document.keys() - _ANNOTATIONS) and not keywords & kind.VALIDATORS.keys():
            raise ValueError('it has no keyword such as "type" or "properties", so any answer would pass')
        self._dialect = specification_with(draft, default=DRAFT202012)
        root = self._dialect.create_resource(document)
        self._check_references(root, Registry().resolver_with_root(root), set())
        # An empty registry keeps `$ref` from fetching anything.
        self._validator = kind(document, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
        text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        # Not every vendor takes a schema as a field of the request, so the prompt always carries it.
        self.note = Note(f"{_INSTRUCTION}\n{text}")

    @classmethod
    def load(cls, source: str | Path | Json) -> Schema:
        """`source` is the schema itself, or its file."""
        try:
            document = source if isinstance(source, dict) else json.loads(Path(source).read_bytes())
            if not isinstance(document, dict):
                raise ValueError("it is not a JSON object")
            return cls(document)
        except OSError as error:
            problem = f"{error.strerror}"
        except UnicodeDecodeError:
            problem = "it is not UTF-8 text"
        except json.JSONDecodeError as error:
            problem = f"it is not JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        except SchemaError as error:
            problem = _describe(error)
        except RecursionError:
            problem = "it is nested too deeply"
        except ValueError as error:
            problem = str(error)
        name = "" if isinstance(source, dict) else f" {source}"
        raise TohError("USAGE", f"Cannot use the schema{name}: {problem}.", _HINT)

    def validate(self, answer: str) -> Any:
        fenced = _FENCED.fullmatch(answer.strip())
        try:
            value = msgspec.json.decode(fenced[1] if fenced else answer)
            errors = list(itertools.islice(self._validator.iter_errors(value), _MAX_PROBLEMS))
        except (msgspec.DecodeError, RecursionError) as error:
            raise TohError("SCHEMA_MISMATCH", f"The answer is not a JSON value: {error}.") from error
        if errors:
            problems = "; ".join(_describe(best_match([error]) or error) for error in errors)
            raise TohError("SCHEMA_MISMATCH", f"The answer does not match the schema: {problems}.")
        return value

    def _check_references(self, resource: Resource[Any], resolver: Any, checked: set[int]) -> None:
        if not isinstance(resource.contents, dict) or id(resource.contents) in checked:
            return
        checked.add(id(resource.contents))
        if "$ref" in resource.contents:
            target = _follow(resource.contents, resolver)
            if id(target.contents) not in checked:  # It may lie under a key that is no schema keyword.
                self._validator_class.check_schema(target.contents)
                referred = self._dialect.create_resource(target.contents)
                self._check_references(referred, target.resolver, checked)
            _refuse_cycle(resource.contents, resolver)
        for child in resource.subresources():
            self._check_references(child, resolver.in_subresource(child), checked)


def _follow(node: Json, resolver: Any) -> Any:
    try:
        return resolver.lookup(str(node["$ref"]))
    except Unresolvable as error:
        raise ValueError(f"the $ref {node['$ref']!r} leads nowhere in the file") from error


def _refuse_cycle(node: Any, resolver: Any) -> None:
    visited = set()
    while isinstance(node, dict) and "$ref" in node:
        if id(node) in visited:
            raise ValueError(f"the $ref {node['$ref']!r} leads only back to itself")
        visited.add(id(node))
        target = _follow(node, resolver)
        node, resolver = target.contents, target.resolver


def _describe(error: ValidationError | SchemaError) -> str:
    """A message starts with the offending value, which can be long, and ends with what is wrong."""
    message = error.message
    if len(message) > _MAX_PROBLEM_LENGTH:
        message = f"{message[: _MAX_PROBLEM_LENGTH // 3]}…{message[-_MAX_PROBLEM_LENGTH // 2 :]}"
    return f"at {error.json_path}, {one_line(message, _MAX_PROBLEM_LENGTH)}"
