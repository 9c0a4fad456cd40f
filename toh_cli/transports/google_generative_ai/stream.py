"""From a Gemini stream to a reply."""

from typing import Any, ClassVar

from toh_cli.core.messages import Json, Usage, as_text
from toh_cli.net.classify import error_from_payload
from toh_cli.transports.reader import Endings, Shape, StreamReader, decoder_for

_BLOCKED = (
    *("safety", "recitation", "blocklist", "prohibited_content", "spii", "language", "model_armor"),
    *("image_safety", "image_prohibited_content", "image_recitation", "image_other", "prompt_blocked"),
)
_FAULTY = ("malformed_function_call", "unexpected_tool_call", "too_many_tool_calls", "malformed_response")


class FunctionCall(Shape):
    name: str = ""
    args: Json | None = None
    id: str | None = None


class GeminiPart(Shape, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: FunctionCall | None = None


class GeminiContent(Shape):
    parts: list[GeminiPart] | None = None


class Candidate(Shape, rename="camel"):
    content: GeminiContent | None = None
    finish_reason: str | None = None
    finish_message: str | None = None


class GeminiUsage(Shape, rename="camel"):
    prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None


class PromptFeedback(Shape, rename="camel"):
    block_reason: str | None = None


class GeminiChunk(Shape, rename="camel"):
    candidates: list[Candidate] | None = None
    usage_metadata: GeminiUsage | None = None
    prompt_feedback: PromptFeedback | None = None
    error: Any = None


class Reader(StreamReader[GeminiChunk]):
    decoder = decoder_for(GeminiChunk)
    endings: ClassVar[Endings] = {
        "stop": "end",
        "max_tokens": "length",
        "continuation": "length",
        "missing_thought_signature": "INVALID_REQUEST",
        **dict.fromkeys(_BLOCKED, "CONTENT_FILTER"),
        **dict.fromkeys(_FAULTY, "MALFORMED_RESPONSE"),
    }
    _counts = GeminiUsage()

    def read(self, event: GeminiChunk) -> None:
        if event.error:
            raise error_from_payload({"error": event.error})
        if event.usage_metadata and event.usage_metadata.prompt_token_count:
            self._counts = event.usage_metadata
        if event.candidates:
            candidate = event.candidates[0]
            for part in (candidate.content and candidate.content.parts) or ():
                self._read_part(part)
            if candidate.finish_reason and candidate.finish_reason != "FINISH_REASON_UNSPECIFIED":
                self.finish_reason, self.explanation = candidate.finish_reason, candidate.finish_message or ""
        elif event.prompt_feedback and event.prompt_feedback.block_reason:
            self.finish_reason, self.explanation = "PROMPT_BLOCKED", event.prompt_feedback.block_reason

    def is_complete(self) -> bool:
        """There is no last event: the body just ends."""
        return bool(self.finish_reason)

    def conclude(self) -> None:
        counts, thoughts = self._counts, self._counts.thoughts_token_count or 0
        prompt, cached = counts.prompt_token_count or 0, counts.cached_content_token_count or 0
        output = (counts.candidates_token_count or 0) + thoughts
        self.accumulator.usage = Usage(max(0, prompt - cached), cached, 0, output, thoughts)

    def _read_part(self, part: GeminiPart) -> None:
        accumulator = self.accumulator
        signature = {"thoughtSignature": part.thought_signature} if part.thought_signature else None
        if call := part.function_call:
            accumulator.append(accumulator.call(call.id, call.name, signature), as_text(call.args or {}))
            return
        if signature:  # A signed part must go back alone, not joined to its neighbours.
            accumulator.end_block()
            (accumulator.reasoning_block() if part.thought else accumulator.text_block()).native = signature
        if part.thought:
            accumulator.reasoning(part.text or "")
        elif part.text:
            accumulator.text(part.text)
        if signature:
            accumulator.end_block()
