"""Which images a request carries within the vendor's limits, and the text beside or in place of each.

That text is part of the cached prefix, so it never depends on anything that changes between requests.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from toh_cli.config.settings import BOUNDS, within_bound
from toh_cli.core.errors import TohError
from toh_cli.core.messages import (
    AssistantMessage,
    Image,
    Message,
    Text,
    ToolResult,
    UserMessage,
    UserPart,
    images_in,
)
from toh_cli.core.options import WireApi
from toh_cli.core.text import plural
from toh_cli.images import MAX_STORED_SIDE, MIB
from toh_cli.images.store import ImageLost, digest_in
from toh_cli.images.versions import ImageBudget, ImageVersion, request_version
from toh_cli.providers.route import Route

Omission = Literal["text only", "offloaded", "refused", "lost"]

_PLACEHOLDERS: dict[Omission, str] = {
    "text only": "[image omitted because this model accepts text only; attachment sha256:{short}]",
    "offloaded": (
        "[image omitted to keep the request within its image limit; older images are omitted first. "
        "If this image is still needed, read its file again when a path is available; "
        "otherwise ask the user to attach it again.]"
    ),
    "refused": "[image omitted because the provider refused it; attachment sha256:{short}]",
    "lost": "[image omitted because its stored copy is missing or damaged; attachment sha256:{short}]",
}
_GATHERED = Text("Attached image(s) from tool result:")

_LOW_DETAIL_PIXELS = 512 * 512

_MAX_NAMES = 3
_CAUSES: dict[Omission, str] = {
    "text only": "{model} accepts text only",
    "offloaded": "the request is over its image limit",
    "refused": "refused by the provider",
    "lost": "missing from toh's image store, or damaged",
}


class ImageSlot(Struct):
    """One occurrence of an image, and what becomes of it in this request."""

    image: Image
    message: int  # Its message's place in the conversation, from 1.
    position: int  # Its place among that message's images, from 1.
    anchor: str  # The id of the turn or call that brought it.
    in_this_turn: bool
    is_new: bool  # No reply has followed it yet.
    outcome: ImageVersion | Omission = "text only"

    @property
    def name(self) -> str:
        return self.image.name or self.image.id

    @property
    def text(self) -> str:
        if isinstance(self.outcome, ImageVersion):
            width, height = self.outcome.size
            return f"Image {self.image.id}; request image {width}x{height}px."
        return _PLACEHOLDERS[self.outcome].format(short=digest_in(self.image.id)[:8])


class ImageLimits(Struct, frozen=True):
    """The defaults suit an unknown server. Many local ones cannot decode WebP."""

    pixel_budget: int = 1_150_000
    max_side: int = 2000  # Behind a gateway too, Claude refuses more in a request of over 20 images.
    max_bytes: int = MIB
    webp: bool = False
    max_images: int = 100
    count_step: int = 20
    max_request_bytes: int = 128 * MIB
    request_bytes_step: int = 64 * MIB
    max_inline_bytes: int = 20 * MIB
    inline_bytes_step: int = 10 * MIB
    upload_timeout: float = 60.0
    upload_lifetime: int = 7 * 24 * 3600
    refresh_margin: int = 3600
    cleanup_batch: int = 100


_DEEPSEEK = ImageLimits(pixel_budget=640_000, max_side=MAX_STORED_SIDE, webp=True, max_images=600)
_OPENAI = ImageLimits(pixel_budget=1536 * 32 * 32, max_bytes=4 * MIB, webp=True, max_images=500)
# Claude takes 5 MB of base64 an image, and scales down what is larger than 1568 pixels or 1.15 megapixels.
_CLAUDE = ImageLimits(max_side=1568, max_bytes=3_750_000, webp=True)

_BY_VENDOR = {
    "deepseek": _DEEPSEEK,
    "openai": _OPENAI,
    "azure": _OPENAI,
    "groq": ImageLimits(max_images=3, count_step=2, max_inline_bytes=3 * MIB, inline_bytes_step=MIB),
    "mistral": ImageLimits(max_images=8, count_step=4),
}
_BY_API: dict[WireApi, ImageLimits] = {
    "anthropic_messages": _CLAUDE,
    "bedrock_converse": replace(_CLAUDE, max_images=20, count_step=10, max_inline_bytes=16 * MIB),
    # The whole request, text included, has to stay under 20 MB.
    "google_generative_ai": ImageLimits(
        pixel_budget=1536 * 1536, max_bytes=4 * MIB, webp=True, max_images=900, max_inline_bytes=16 * MIB
    ),
}


def limits_for(route: Route) -> ImageLimits:
    vendor = _BY_VENDOR.get(route.vendor) or _BY_API.get(route.api) or ImageLimits()
    chosen: dict[str, Any] = {}
    for table in route.image_limits:
        given = {name: value for name, value in asdict(table).items() if value is not None}
        chosen |= ({"pixel_budget": _LOW_DETAIL_PIXELS} if given.pop("detail", None) == "low" else {}) | given
    values = asdict(vendor) | chosen
    for name, bound_name in BOUNDS.items():
        if within_bound(name, values[name], values[bound_name]):
            continue
        if name in chosen:
            message = f"`{name}` ({values[name]}) is too large for `{bound_name}` ({values[bound_name]})"
            raise TohError("CONFIG", f"In the image_limits of {route.provider}, {message}.")
        values[name] = max(1, values[bound_name] // 2)
    return ImageLimits(**values)


def images_to_offload(sizes: Sequence[int], limits: ImageLimits, max_bytes: int, byte_step: int) -> int:
    """How many of the oldest images to leave out. `sizes` runs from oldest to newest.

    The excess is rounded up to whole steps. The answer then stays the same while more images arrive,
    and so does the prefix of the request, which the provider has cached.
    """
    excess_images = _round_up(len(sizes) - limits.max_images, limits.count_step)
    excess_bytes = _round_up(sum(sizes) - max_bytes, byte_step)
    bytes_to_free = excess_bytes + 1 if excess_bytes and byte_step > 1 else excess_bytes
    for count, freed in enumerate(accumulate(sizes, initial=0)):
        if count >= excess_images and freed >= bytes_to_free:
            return count
    return len(sizes)


def base64_length(size: int) -> int:
    return _round_up(size, 3) // 3 * 4


def _round_up(amount: int, step: int) -> int:
    return -(-max(0, amount) // step) * step


class ImagePlan:
    """Every image of a conversation, and what becomes of it in one request."""

    def __init__(self, messages: Sequence[Message], limits: ImageLimits) -> None:
        self._messages, self._limits = messages, limits
        self.slots: list[ImageSlot] = []  # Oldest first.
        numbered = list(enumerate(messages, 1))
        this_turn = max((n for n, m in numbered if isinstance(m, UserMessage) and m.turn), default=0)
        last_reply = max((n for n, m in numbered if isinstance(m, AssistantMessage)), default=0)
        turn = ""
        for n, message in numbered:
            if isinstance(message, UserMessage):
                turn = message.turn or turn
            anchor = message.call_id if isinstance(message, ToolResult) else turn
            for position, image in enumerate(images_in(message), 1):
                self.slots.append(ImageSlot(image, n, position, anchor, n >= this_turn, n > last_reply))

    @property
    def sent(self) -> list[tuple[ImageSlot, ImageVersion]]:
        """The slots whose image goes into the request."""
        return [(slot, slot.outcome) for slot in self.slots if isinstance(slot.outcome, ImageVersion)]

    @property
    def versions(self) -> list[ImageVersion]:
        return [version for _, version in self.sent]

    @property
    def left_out(self) -> list[ImageSlot]:
        """The slots of the images that the model will not see anywhere in the request."""
        seen = {version.image_id for version in self.versions}
        return [slot for slot in self.slots if slot.image.id not in seen]

    async def choose_versions(self) -> None:
        """Give a version to each slot that the request has room for."""
        limits = self._limits
        budget = ImageBudget(limits.pixel_budget, limits.max_bytes, limits.max_side, limits.webp)
        byte_limit = limits.max_request_bytes, limits.request_bytes_step
        # The first pass needs only the log, so an image that it leaves out is never read.
        at_most = [min(slot.image.size, limits.max_bytes) for slot in self.slots]
        first_kept = images_to_offload(at_most, limits, *byte_limit)
        for n, slot in enumerate(self.slots):
            try:
                slot.outcome = await request_version(slot.image, budget) if n >= first_kept else "offloaded"
            except ImageLost:
                slot.outcome = "lost"
        self._offload([version.bytes for version in self.versions], *byte_limit)

    def fit_inline(self) -> None:
        """Leave out what does not fit in the request's own body."""
        sizes = [base64_length(version.bytes) for version in self.versions]
        self._offload(sizes, self._limits.max_inline_bytes, self._limits.inline_bytes_step)

    def _offload(self, sizes: Sequence[int], max_bytes: int, byte_step: int) -> None:
        for slot, _ in self.sent[: images_to_offload(sizes, self._limits, max_bytes, byte_step)]:
            slot.outcome = "offloaded"

    def lay_out(self) -> list[Message]:
        """The conversation with a caption or placeholder for each image, and images only in user messages."""
        upcoming = iter(self.slots)
        laid_out: list[Message] = []
        # Nothing may come between the results of one step, so their images wait for the last of them.
        for _, run in groupby(self._messages, type):
            gathered: list[Image] = []
            for message in run:
                if isinstance(message, UserMessage):
                    message = replace(message, content=_user_parts(message, upcoming))
                elif isinstance(message, ToolResult) and message.images:
                    own = [next(upcoming) for _ in message.images]
                    gathered += [slot.image for slot in own if isinstance(slot.outcome, ImageVersion)]
                    lines = filter(None, [message.output, *(slot.text for slot in own)])
                    message = replace(message, output="\n".join(lines), images=())
                laid_out.append(message)
            if gathered:
                laid_out.append(UserMessage((_GATHERED, *gathered)))
        return laid_out


def omission_notices(slots: Sequence[ImageSlot], model: str) -> Iterator[str]:
    for omission, cause in _CAUSES.items():
        if names := [slot.name for slot in slots if slot.outcome == omission]:
            shown = ", ".join(names[:_MAX_NAMES]) + (", …" if len(names) > _MAX_NAMES else "")
            yield f"Left out {plural(len(names), 'image')} ({shown}): {cause.format(model=model)}."


def _user_parts(message: UserMessage, upcoming: Iterator[ImageSlot]) -> tuple[UserPart, ...]:
    parts: list[UserPart] = []
    for part in message.content:
        if not isinstance(part, Image):
            parts.append(part)
        elif isinstance((slot := next(upcoming)).outcome, ImageVersion):
            parts += [Text(f"\n{slot.text}" if parts else slot.text), part]
        else:
            parts.append(Text(slot.text))
    return tuple(parts)
