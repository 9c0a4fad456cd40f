import pytest
from support.streams import STREAMS
from support.wires import body_for, route_to

from toh_cli.core.messages import ToolSpec
from toh_cli.transports.tool_schemas import tool_parameters

STRING = {"type": "string"}


def sent(schema, *, plain=False, **route):
    return tool_parameters(route_to(**route), ToolSpec("t", "", schema), plain=plain)


def value_sent(schema, **options):
    return sent({"properties": {"a": schema}, "$defs": {"n": {"type": "integer"}}}, **options)["properties"][
        "a"
    ]


@pytest.mark.parametrize("api", STREAMS)
def test_no_wire_api_gets_a_choice_at_the_root(api):
    either = ToolSpec("t", "", {"properties": {"id": STRING}, "anyOf": [{"required": ["id"]}, {}]})
    assert "anyOf" not in str(body_for(route_to(api), tools=[either]))


def test_the_branches_of_a_root_are_merged():
    branches = {
        name: {"properties": {"op": {"const": name}, name: STRING}, "required": ["op", name]} for name in "ab"
    }
    root = sent({"oneOf": [{"$ref": "#/$defs/a"}, branches["b"], {"$ref": "#/$defs/b"}], "$defs": branches})
    assert (root["type"], root["required"], list(root["properties"])) == ("object", ["op"], ["op", "a", "b"])
    assert [form["enum"] for form in root["properties"]["op"]["anyOf"]] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"type": ["array", "null"]}, {"type": ["array", "null"], "items": {}}),
        ({"items": [STRING]}, {"type": "array", "items": {"anyOf": [STRING]}}),
        ({"enum": [1, 2]}, {"type": "number", "enum": [1, 2]}),
        ({"type": "string", "required": True}, STRING),
        ({"properties": {}, "required": ["gone"]}, {"type": "object", "properties": {}, "required": []}),
        ({"type": "string", "maxLength": None, "default": None}, STRING | {"default": None}),
        (True, {}),
    ],
)
def test_a_value_is_made_valid_without_narrowing_it(written, expected):
    assert value_sent(written) == expected


@pytest.mark.parametrize("route", [{"dialect": "moonshot"}, {"dialect": "xai"}, {"model": "org/kimi-k3"}])
def test_a_vendor_that_needs_types_gets_them(route):
    assert value_sent({}, **route) == STRING
    assert value_sent({"type": "array"}, **route)["items"] == STRING
    assert value_sent({"type": "string", "anyOf": [{}]}, **route) == {"anyOf": [STRING]}
    assert value_sent({"$ref": "#/$defs/n", "title": "n"}, **route) == {"$ref": "#/$defs/n"}


def test_the_plain_form_has_no_references_choices_or_constraints():
    written = {"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}], "minimum": 1, "description": "d"}
    assert value_sent(written, plain=True) == {"type": "integer", "description": "d"}


def test_the_plain_form_only_describes_a_property_with_an_unusual_name():
    root = sent({"properties": {"$top": STRING, "id": STRING}, "required": ["$top", "id"]}, plain=True)
    assert (root["properties"], root["required"]) == ({"id": STRING}, ["id"])
    assert "$top" in root["description"]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("junk", [None, 7, "#", [7, [], {"$ref": "#"}], {"a": None}])
def test_a_malformed_schema_still_gives_an_object(junk, plain):
    node = dict.fromkeys(("type", "properties", "items", "anyOf", "allOf", "required", "enum", "$ref"), junk)
    assert sent(node | {"$defs": {"a": node}}, plain=plain)["type"] == "object"
    assert isinstance(value_sent(node, plain=plain), dict)
