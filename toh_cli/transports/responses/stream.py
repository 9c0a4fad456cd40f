"""From a Responses stream to a reply."""

from collections import defaultdict, deque
from typing import Any, ClassVar

import msgspec

from toh_cli.core.messages import Json, Opaque, Search, Source, as_text
from toh_cli.net.classify import error_from_payload
from toh_cli.transports.accumulator import PartBuffer
from toh_cli.transports.reader import (
    Endings,
    OpenAiUsage,
    Shape,
    StreamReader,
    WebLink,
    decoder_for,
    sources_in,
)

_TEXT = "response.output_text.delta"
_REASONING = (
    "response.reasoning_text.delta",
    "response.reasoning_summary_text.delta",
    "response.reasoning.delta",
)
_ARGUMENTS = "response.function_call_arguments.delta"
_ADDED, _FINISHED = "response.output_item.added", "response.output_item.done"
_TERMINAL = ("response.completed", "response.incomplete", "response.failed")


class Incomplete(Shape):
    reason: str | None = None


class FinalResponse(Shape):
    status: str | None = None
    output: list[Json] | None = None
    usage: OpenAiUsage | None = None
    incomplete_details: Incomplete | None = None
    error: Any = None


class ResponsesEvent(Shape):
    type: str
    delta: str = ""
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int | None = None
    item: Json | None = None
    response: FinalResponse | None = None
    error: Any = None
    code: Any = None
    message: Any = None


class ItemContent(Shape):
    text: str | None = None
    refusal: str | None = None
    annotations: list[WebLink] | None = None


class SearchAction(Shape):
    queries: list[str] | None = None
    query: str | None = None
    url: str | None = None  # The page that was opened or searched in.
    sources: list[WebLink] | None = None

    def search(self, item: Json) -> Search:
        queries = self.queries or ([self.query] if self.query else [])
        return Search(tuple(queries), sources_in([*(self.sources or ()), WebLink(self.url)]), item)


class OutputItem(Shape):
    """An output item of one of the types that toh reads."""

    call_id: str | None = None
    name: str | None = None
    arguments: str | Json | None = None
    content: list[ItemContent] | None = None
    summary: list[ItemContent] | None = None
    action: SearchAction | None = None


class _ItemState(msgspec.Struct, eq=False):
    """One output item, from its first event on."""

    type: str
    block: PartBuffer | None
    streamed: bool = False
    finished: bool = False


class Reader(StreamReader[ResponsesEvent]):
    decoder = decoder_for(ResponsesEvent)
    known_types = (_TEXT, *_REASONING, _ARGUMENTS, _ADDED, _FINISHED, *_TERMINAL)
    endings: ClassVar[Endings] = {
        **dict.fromkeys(("max_output_tokens", "max_tokens"), "length"),
        **dict.fromkeys(("content_filter", "refusal"), "CONTENT_FILTER"),
    }

    def start(self) -> None:
        # By index and by id: llama.cpp sends no indexes, and Copilot's ids change from event to event.
        self._outputs: dict[int | str | None, _ItemState] = {}
        self._opened: list[_ItemState] = []
        self._cited: dict[str, Source] = {}

    def read(self, event: ResponsesEvent) -> None:
        kind = event.type
        if kind == _TEXT:
            self._streaming("message", event)
            self.accumulator.text(event.delta)
        elif kind in _REASONING:
            self._streaming("reasoning", event)
            self.accumulator.reasoning(event.delta)
        elif kind == _ARGUMENTS:
            if call := self._streaming("function_call", event):
                self.accumulator.append(call, event.delta)
        elif kind == "response.reasoning_summary_part.added" and event.summary_index:
            self.accumulator.reasoning("\n\n")
        elif kind == _ADDED and event.item:
            self._open(event.item, event.output_index)
        elif kind == _FINISHED and (item := event.item):
            found = self._find(str(item.get("type")), _id_of(item) or event.output_index, event.output_index)
            self._finish(found or self._open(item, event.output_index), item)
        elif kind in _TERMINAL:
            self._end(event.response or FinalResponse(), kind.removeprefix("response."))
        elif kind in ("error", "response.error"):
            raise error_from_payload({"error": event.error, "code": event.code, "message": event.message})

    def is_complete(self) -> bool:
        """A call that never got its last event may lack some of its arguments."""
        calls = (output for output in self._opened if output.type == "function_call")
        return self.done and (bool(self.finish_reason) or all(call.finished for call in calls))

    def conclude(self) -> None:
        """Where no search listed its sources, the answer's citations stand for them."""
        searches = (part for part in self.accumulator.parts if isinstance(part, Search))
        if self._cited and not any(search.sources for search in searches):
            self.accumulator.add(Search(sources=tuple(self._cited.values())))

    def _find(self, type: str, *keys: int | str | None) -> _ItemState | None:
        """The unfinished item that an event is about."""
        for key in keys:
            output = self._outputs.get(key)
            if output and output.type == type and not output.finished:
                return output
        return None

    def _streaming(self, type: str, event: ResponsesEvent) -> PartBuffer | None:
        """Note that an item's content comes in deltas. Some gateways never announce the item."""
        output = self._outputs.get(event.output_index)
        if event.output_index is None or not output or output.type != type:
            unannounced = {"type": type, "id": event.item_id}
            output = self._find(type, event.item_id, None) or self._open(unannounced, event.output_index)
        output.streamed = True
        return output.block

    def _open(self, item: Json, index: int | None) -> _ItemState:
        block = None
        match type := str(item.get("type")):
            case "message":
                self.accumulator.paragraph()
                block = self.accumulator.text_block()
            case "reasoning":
                self.accumulator.end_block()
                block = self.accumulator.reasoning_block()
            case "function_call":
                call = msgspec.convert(item, OutputItem)
                block = self.accumulator.call(call.call_id, call.name or "")
        output = self._outputs[index] = _ItemState(type, block)
        self._outputs[_id_of(item) or index] = output
        self._opened.append(output)
        return output

    def _finish(self, output: _ItemState, item: Json) -> None:
        output.finished = True
        if output.block:
            self._fill(output.block, item, streamed=output.streamed)
        elif output.type == "web_search_call":
            self.accumulator.add((msgspec.convert(item, OutputItem).action or SearchAction()).search(item))
        else:
            self.accumulator.add(Opaque(item))

    def _fill(self, block: PartBuffer, item: Json, *, streamed: bool) -> None:
        """The finished item overrides the deltas, and is the only source if nothing was streamed."""
        fields = msgspec.convert(item, OutputItem)
        text = "".join(part.text or "" for part in fields.content or ())
        if block.kind == "call":
            arguments = as_text(fields.arguments or "")
            block.name = fields.name or block.name
            if not streamed:
                self.accumulator.append(block, arguments)
            elif arguments:
                block.rewrite(arguments)
            block.native = {
                key: value for key, value in item.items() if key not in ("call_id", "name", "arguments")
            }
        elif block.kind == "reasoning":
            summary = "\n\n".join(part.text or "" for part in fields.summary or ())
            if not streamed:
                self.accumulator.reasoning(text or summary)
            elif not (block.is_empty or text or summary or item.get("encrypted_content")):
                item["content"] = [{"type": "reasoning_text", "text": block.text}]
            block.native = item
        else:
            if streamed:
                self.accumulator.complete(block, text)
            else:
                self.accumulator.text(text)
            block.native = item if block.text == text else None
            for part in fields.content or ():
                self._cited |= {source.url: source for source in sources_in(part.annotations or ())}
            if refusal := "".join(part.refusal or "" for part in fields.content or ()):
                self.finish_reason, self.explanation = "refusal", refusal

    def _end(self, response: FinalResponse, status: str) -> None:
        if response.error or "failed" in (status, response.status):
            raise error_from_payload({"error": response.error or "it gave no reason"})
        self._reconcile(response.output or [])
        if counts := response.usage:
            self.accumulator.usage = counts.usage()
            self.accumulator.cost = float(counts.cost) if isinstance(counts.cost, int | float) else None
        if "incomplete" in (status, response.status):
            details = response.incomplete_details
            self.finish_reason = (details and details.reason) or "max_output_tokens"
        elif response.status == "cancelled":
            self.finish_reason = response.status
        self.done = True

    def _reconcile(self, items: list[Json]) -> None:
        """Take from the closing list what the stream left out. Its ids and indexes can differ."""
        unmatched: defaultdict[str, deque[_ItemState]] = defaultdict(deque)
        for opened in self._opened:
            unmatched[opened.type].append(opened)
        for index, item in enumerate(items):
            alike = unmatched[str(item.get("type"))]
            output = alike.popleft() if alike else self._open(item, index)
            if not output.finished and item.get("status") != "in_progress":
                self._finish(output, item)
            elif output.block and (stored := output.block.native) and item.get("encrypted_content"):
                # Azure sends the encrypted reasoning only in the closing list.
                stored["encrypted_content"] = stored.get("encrypted_content") or item["encrypted_content"]


def _id_of(item: Json) -> str | None:
    found = item.get("id")
    return found if isinstance(found, str) else None
