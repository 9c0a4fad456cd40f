"""Tools in a form that the route accepts. One schema that a vendor dislikes fails the whole request."""

import re
from functools import lru_cache
from typing import Any, Literal

import msgspec

from toh_cli.core.messages import Json, ToolSpec, as_text
from toh_cli.providers.route import Route

# "typed" guesses a type where the schema allows any. "plain" also keeps to `_PLAIN_KEYWORDS`.
Strictness = Literal["usual", "typed", "plain"]

_MAX_DEPTH = 32
_MAX_CHOICE_DEPTH = 4  # A branch can refer back to the root.
_CHOICES = ("anyOf", "oneOf", "allOf")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_PLAIN_KEYWORDS = ("type", "description", "enum", "properties", "required", "items")
_PLAIN_NAME = r"[a-zA-Z0-9_.-]{1,64}"  # Anthropic refuses any other property, such as `$filter`.
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
_JSON_TYPES = ("integer", *_TYPES.values())


def tool_parameters(route: Route, tool: ToolSpec, *, plain: bool = False) -> Json:
    """The result is shared between requests, so it must not be changed."""
    # These models' servers validate the schema, even behind a gateway.
    is_checked = route.is_family("kimi", "grok", "gemini") and route.api != "google_generative_ai"
    typed = is_checked or route.quirks.needs_types
    strictness: Strictness = "typed" if typed else "usual"
    return _parameters(msgspec.json.encode(tool.parameters), "plain" if plain else strictness)


@lru_cache(maxsize=512)
def _parameters(encoded: bytes, strictness: Strictness) -> Json:
    document = msgspec.json.decode(encoded)
    root = _flatten(document, document)
    for keyword in ("enum", "const", "not"):
        root.pop(keyword, None)
    return normalize_schema(root | {"type": "object"}, strictness, document)


def _flatten(node: Any, document: Json, depth: int = 0) -> Json:
    """One object with the properties of all the branches, since vendors refuse a choice at the root."""
    node = _follow(node, document) if depth < _MAX_CHOICE_DEPTH else {}
    flat = {key: value for key, value in node.items() if key not in _CHOICES}
    properties, required = dict(_object(flat.get("properties"))), _array(flat.get("required"))
    for keyword in _CHOICES:
        branches = [_flatten(branch, document, depth + 1) for branch in _array(node.get(keyword))]
        for name in dict.fromkeys(name for branch in branches for name in branch["properties"]):
            forms = [branch["properties"][name] for branch in branches if name in branch["properties"]]
            forms = [form for n, form in enumerate(forms) if form not in forms[:n]]
            properties.setdefault(name, forms[0] if len(forms) == 1 else {"anyOf": forms})
        lists = [_array(branch.get("required")) for branch in branches]
        needed_by = any if keyword == "allOf" else all
        required = required + [name for name in properties if lists and needed_by(name in x for x in lists)]
    return flat | {"properties": properties} | ({"required": required} if required else {})


def normalize_schema(
    schema: Any, strictness: Strictness = "usual", document: Json | None = None, depth: int = 0
) -> Json:
    """Valid JSON Schema in which each array has `items`, and each value a `type` if one is implied."""

    def child(value: Any) -> Json:
        return normalize_schema(value, strictness, document, depth + 1)

    given = _object(schema) if depth < _MAX_DEPTH else {}
    node = {key: value for key, value in given.items() if value is not None or key in ("const", "default")}
    node.pop("$schema", None)
    if "const" in node:  # Gemini ignores it, but obeys an `enum` of one value.
        node["enum"] = [node.pop("const")]
    if strictness == "plain":
        node = _plain(node, document or {})
    elif strictness == "typed" and "$ref" in node:
        return {"$ref": node["$ref"]}  # Kimi refuses anything beside it.
    if isinstance(items := node.get("items"), list):  # The older spelling of a tuple.
        node["items"] = {"anyOf": items} if items else {}
    kind = _implied_type(node) or (strictness != "usual" and "string")
    if kind and not node.keys() & {"type", "$ref", *_CHOICES}:
        node["type"] = kind
    if node.get("type") == "array" or "array" in _array(node.get("type")):
        node.setdefault("items", {"anyOf": node["prefixItems"]} if node.get("prefixItems") else {})
    # Kimi wants a choice's type in its branches, and not beside it.
    moves_type = strictness == "typed" and {"type", "anyOf"} <= node.keys()
    inherited = {"type": node.pop("type")} if moves_type else {}
    for key, value in node.items():
        if key in _NAMED_SCHEMAS:
            node[key] = {name: child(each) for name, each in _object(value).items()}
        elif key in (*_CHOICES, "prefixItems"):
            node[key] = [child(inherited | _object(each)) for each in _array(value)]
        elif key == "items" or (key == "additionalProperties" and _object(value)):
            node[key] = child(value)
    if required := [name for name in _array(node.get("required")) if isinstance(name, str)]:
        known = node.get("properties", required)
        node["required"] = [name for name in dict.fromkeys(required) if name in known]
    elif node.get("required") != []:  # Such as draft 3's `true`.
        node.pop("required", None)
    return node


def _plain(node: Json, document: Json) -> Json:
    """A `$ref` keeps only its type and values, as it may be recursive. A choice becomes its first branch."""
    first: Any = next((each for key in _CHOICES for each in _array(node.get(key))), {})
    merged = _object(first) | node
    target = _follow(merged, document)
    merged |= {key: target[key] for key in ("type", "enum") if key in target}
    types = [kind for kind in _array(merged.get("type")) or [merged.get("type")] if kind in _JSON_TYPES]
    plain = {key: merged[key] for key in _PLAIN_KEYWORDS if merged.get(key) is not None and key != "type"}
    properties = _object(plain.get("properties"))
    if odd := {name: each for name, each in properties.items() if not re.fullmatch(_PLAIN_NAME, name)}:
        plain["properties"] = {name: each for name, each in properties.items() if name not in odd}
        plain["description"] = f"{plain.get('description', '')} More properties: {as_text(odd)}".lstrip()
    return plain | ({"type": types[0]} if types else {})


def _implied_type(node: Json) -> str | None:
    if node.keys() & {"properties", "additionalProperties"}:
        return "object"
    if node.keys() & {"items", "prefixItems"}:
        return "array"
    kinds = {_TYPES.get(type(value)) for value in _array(node.get("enum"))}
    return kinds.pop() if len(kinds) == 1 else None


def _follow(node: Any, document: Json) -> Json:
    """The node, with its `$ref` replaced by the schema that it points to."""
    own, target = dict(_object(node)), document
    for name in str(own.pop("$ref", "#/")).split("/")[1:]:
        target = _object(target.get(name))
    return target | own


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
