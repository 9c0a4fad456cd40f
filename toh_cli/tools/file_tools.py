"""The tools that read, change and search files, as the model sees them.

Every request needs these declarations, so what a call does is imported with the first call.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from toh_cli.core.errors import ToolError
from toh_cli.core.messages import Json, ToolResult, ToolSpec, as_text
from toh_cli.core.text import plural
from toh_cli.tools.tool import Arguments, Tool, ToolContext, ToolKind, json_schema

if TYPE_CHECKING:
    from toh_cli.tools.changes import FileEdit


class ReadArguments(Struct):
    path: str
    offset: Annotated[int, Meta(ge=0)] = 1
    limit: Annotated[int, Meta(ge=0)] = 0


class ReadTool(Tool[ReadArguments]):
    name = "read"
    description = (
        "Read a file, image or folder. A line's `N|` prefix is not in the file. "
        "`offset` is the first line, from 1; `limit` is how many (2000, up to 48 KB)."
    )
    arguments = ReadArguments
    kind = "read"
    subject_argument = "path"
    concurrent = True

    @classmethod
    def summary(cls, details: Json) -> str:
        return plural(details["lines"], "line")

    async def run(self, arguments: ReadArguments, context: ToolContext) -> ToolResult:
        from toh_cli.tools.read import read

        return await read(context, arguments.path, arguments.offset, arguments.limit, "offset={}")


class FileTool(Tool[Arguments]):
    """A tool that changes text files. They all share permissions, masks, diffs and undo."""

    kind = "edit"
    subject_argument = "path"
    changes_files = True

    @abstractmethod
    def file_edits(self, arguments: Arguments) -> list[FileEdit]:
        """The edits that a call asks for. They are made in order: all of them, or none."""

    async def run(self, arguments: Arguments, context: ToolContext) -> ToolResult:
        from toh_cli.tools.changes import change_files

        return await change_files(self.file_edits(arguments), context)


class WriteArguments(Struct):
    path: str
    content: str


class WriteTool(FileTool[WriteArguments]):
    name = "write"
    description = "Create a file, with its folders, or replace one that you have read in full."
    arguments = WriteArguments

    def file_edits(self, arguments: WriteArguments) -> list[FileEdit]:
        from toh_cli.tools.changes import write_file

        return [write_file(arguments.path, arguments.content)]


class Edit(Struct, forbid_unknown_fields=True):
    old_text: str
    new_text: str
    replace_all: bool | None = None


class EditArguments(Struct):
    path: str
    old_text: str | None = None
    new_text: str | None = None
    replace_all: bool = False
    edits: list[Edit] = []


class EditTool(FileTool[EditArguments]):
    name = "edit"
    description = (
        "Replace `old_text`, which must match exactly, and once unless `replace_all`. "
        "Or give `edits`: made in order, all or none."
    )
    arguments = EditArguments

    def spec(self) -> ToolSpec:
        """The schema of `Edit` is inlined, since not every vendor follows a `$ref`."""
        schema = json_schema(EditArguments)
        properties = schema["properties"] | {"edits": {"type": "array", "items": json_schema(Edit)}}
        parameters = {"type": "object", "properties": properties, "required": schema["required"]}
        return ToolSpec(self.name, self.description, parameters)

    def file_edits(self, arguments: EditArguments) -> list[FileEdit]:
        from toh_cli.tools.replacements import edit_file

        old, new, every = arguments.old_text, arguments.new_text, arguments.replace_all
        edits = [
            (each.old_text, each.new_text, every if each.replace_all is None else each.replace_all)
            for each in arguments.edits
        ]
        if old or new or not edits:  # Some models fill in every argument, and leave the unused ones empty.
            if old is None or new is None:
                raise ToolError("Invalid arguments: edit needs both old_text and new_text, or edits.")
            edits.insert(0, (old, new, every))
        return [edit_file(arguments.path, edits)]


class EditorArguments(Struct):
    command: Literal["view", "create", "str_replace", "insert"]
    path: str
    file_text: str | None = None
    old_str: str | None = None
    new_str: str | None = None
    insert_line: Annotated[int, Meta(ge=0)] | None = None
    view_range: list[int] | None = None


class StrReplaceEditorTool(FileTool[EditorArguments]):
    name = "str_replace_editor"
    description = (
        "`view` a folder, or a file's numbered lines (2000 at most; `view_range` is [first, last]). "
        "`create` a file from `file_text`. `str_replace` the one exact match of `old_str` with `new_str`. "
        "`insert` `new_str` after line `insert_line`."
    )
    arguments = EditorArguments

    def spec(self) -> ToolSpec:
        spec = super().spec()
        properties = spec.parameters["properties"]
        command = {"type": "string", **properties["command"]}  # Some vendors refuse an enum without a type.
        return replace(spec, parameters=spec.parameters | {"properties": properties | {"command": command}})

    @classmethod
    def kind_of(cls, arguments: Json) -> ToolKind:
        return "read" if arguments.get("command") == "view" else cls.kind

    @classmethod
    def summary(cls, details: Json) -> str:
        return ReadTool.summary(details)

    async def run(self, arguments: EditorArguments, context: ToolContext) -> ToolResult:
        from toh_cli.tools.read import read

        if arguments.command != "view":
            return await super().run(arguments, context)
        match arguments.view_range or [1, -1]:
            case [first, last] if first >= 0 and (last == -1 or last >= max(first, 1)):
                count = max(0, last - max(first, 1) + 1)
                return await read(context, arguments.path, first, count, "view_range=[{}, -1]")
        raise ToolError("Invalid view_range.", "It is [first, last], from 1. A last of -1 is the file's end.")

    def file_edits(self, arguments: EditorArguments) -> list[FileEdit]:
        from toh_cli.tools.changes import write_file
        from toh_cli.tools.replacements import edit_file, insert_lines

        match arguments:
            case EditorArguments(command="create", file_text=str(text)):
                return [write_file(arguments.path, text)]
            case EditorArguments(command="str_replace", old_str=str(old), new_str=new):
                return [edit_file(arguments.path, [(old, new or "", False)])]
            case EditorArguments(command="insert", insert_line=int(line), new_str=str(new)):
                return [insert_lines(arguments.path, line, new)]
        needs = {"create": "file_text", "str_replace": "old_str", "insert": "insert_line and new_str"}
        raise ToolError(f"Invalid arguments: {arguments.command} needs {needs[arguments.command]}.")


class PatchArguments(Struct):
    input: str


class ApplyPatchTool(FileTool[PatchArguments]):
    name = "apply_patch"
    description = (
        "Change files, all or none. Give each hunk 3 lines of context.\n"
        "*** Begin Patch\n*** Update File: PATH\n*** Move to: PATH (optional)\n"
        "@@ an earlier line (optional)\n context\n-old\n+new\n"
        "*** Add File: PATH\n+line\n*** Delete File: PATH\n*** End Patch"
    )
    arguments = PatchArguments

    @classmethod
    def subject(cls, arguments: Json) -> str:
        paths = re.findall(r"\n\*\*\* \w+ File: *(.*\S)", as_text(arguments.get("input", "")))
        return ", ".join(dict.fromkeys(paths))

    def file_edits(self, arguments: PatchArguments) -> list[FileEdit]:
        from toh_cli.tools.patch import parse_patch

        return parse_patch(arguments.input)


class SearchTool(Tool[Arguments]):
    kind = "search"
    concurrent = True

    @classmethod
    def subject(cls, arguments: Json) -> str:
        """For example `TODO in src *.py`."""
        pattern = as_text(arguments.get("pattern", ""))
        places = [as_text(arguments[key]) for key in ("path", "glob") if (arguments.get(key) or ".") != "."]
        return f"{pattern} in {' '.join(places)}" if places else pattern


class GrepArguments(Struct):
    pattern: str
    path: str = "."
    glob: str = ""
    ignore_case: bool = False
    context: int = 0


class GrepTool(SearchTool[GrepArguments]):
    name = "grep"
    description = (
        "Search files under `path` for a Perl-style regex within a line; up to 200 matches. `glob` picks "
        "files; `context` adds lines. Skips links and ignored, binary and secret files unless named."
    )
    arguments = GrepArguments

    @classmethod
    def summary(cls, details: Json) -> str:
        return plural(details["hits"], "hit")

    async def run(self, arguments: GrepArguments, context: ToolContext) -> ToolResult:
        from toh_cli.tools.search import Query
        from toh_cli.tools.search_results import grep

        query = Query(arguments.pattern, arguments.ignore_case, arguments.context, arguments.glob)
        return await grep(context, arguments.path or ".", query)


class FindArguments(Struct):
    pattern: str
    path: str = "."


class FindTool(SearchTool[FindArguments]):
    name = "find"
    description = (
        "List up to 500 files under `path` by a glob such as `*.py` or `src/**/*.{ts,tsx}`. "
        "Skips ignored folders unless named."
    )
    arguments = FindArguments

    @classmethod
    def summary(cls, details: Json) -> str:
        return plural(details["files"], "file")

    async def run(self, arguments: FindArguments, context: ToolContext) -> ToolResult:
        from toh_cli.tools.search_results import find

        return await find(context, arguments.path or ".", arguments.pattern)
