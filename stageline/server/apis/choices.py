"""What OpenAI's completions and chat completions share: n choices, in chunks or all at once."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, ClassVar

from pydantic import Field

from coordinator.text.tokenizer import Tokenizer
from stageline.server.apis.exchange import Exchange, data_event, new_id
from stageline.server.body import Json, member, only
from stageline.server.encoding import Items, json_pieces
from stageline.server.errors import describe_error
from stageline.server.generation import Generation
from stages.errors import StagelineError

MAX_N = 128


class Choices(Exchange):
    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # the `object` of a whole reply, and of a chunk

    n: int = Field(default=1, ge=1, le=MAX_N)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    response_format: Any = None
    stream_options: Json = Field(default_factory=dict)

    def model_post_init(self, context: Any) -> None:
        only(self.stream_options, "stream_options", "include_usage", "include_obfuscation")
        member(self.stream_options, "include_usage", bool, False)

    @property
    def num_replies(self) -> int:
        return self.n

    @property
    def token_limit(self) -> int | None:
        """The newer field wins, unless it is -1, which sets nothing."""
        given = [own for own in (self.max_completion_tokens, self.max_tokens) if own is not None]
        return min(given, key=lambda own: own == -1, default=None)

    @abstractmethod
    def pieces(self, generation: Generation) -> AsyncIterator[Json]:
        """The choice of each chunk. The columns of its log-probabilities are Items."""

    @abstractmethod
    def split(self, piece: Json) -> Iterator[tuple[str, Any]]:
        """What a piece adds to its choice, each with its kind."""

    @abstractmethod
    def joined(self, added: Mapping[str, list[Any]]) -> Json:
        """The choice of a whole reply, from all that was added of each kind."""

    async def whole(self, generation: Generation) -> Json:
        added: list[dict[str, list[Any]]] = [defaultdict(list) for _ in generation.streams]
        tables: list[dict[str, Items]] = [defaultdict(Items) for _ in generation.streams]
        async for piece in self.pieces(generation):
            for kind, value in (*self.split(piece), ("finish_reason", piece["finish_reason"])):
                added[piece["index"]][kind] += [value] if value else []
            for name, column in (piece["logprobs"] or {}).items():
                tables[piece["index"]][name] += column
        choices = (
            {"index": index, **self.joined(own), "logprobs": table or None}
            | {"finish_reason": own["finish_reason"][0]}
            for index, (own, table) in enumerate(zip(added, tables))
        )
        return self._head(generation, 0) | {"choices": choices, "usage": _usage(generation)}

    async def events(self, generation: Generation) -> AsyncIterator[bytes]:
        has_usage = self.stream_options.get("include_usage")
        head = self._head(generation, 1) | ({"usage": None} if has_usage else {})
        try:
            async for piece in self.pieces(generation):
                if piece["logprobs"]:
                    pieces = json_pieces(head | {"choices": iter([piece])})
                    yield b"".join((b"data: ", *pieces, b"\n\n"))
                else:
                    yield data_event(head | {"choices": [piece]})
            if has_usage:
                yield data_event(head | {"choices": [], "usage": _usage(generation)})
        except StagelineError as error:
            yield data_event(describe_error(error))
        yield b"data: [DONE]\n\n"

    def _head(self, generation: Generation, kind: int) -> Json:
        return {
            "id": new_id(self.id_prefix),
            "object": self.kinds[kind],
            "created": generation.created,
            "model": generation.model,
        }


def _usage(generation: Generation) -> Json:
    prompt, cached, generated, reasoning = generation.usage()
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def spell(tokenizer: Tokenizer | None, token_id: int, is_first: bool = False) -> tuple[str, bytes]:
    """A token's name and bytes. One that is no text of its own still gets a name of its own."""
    data = tokenizer.token_bytes(token_id, is_first) if tokenizer else b""
    try:
        return data.decode() or f"token_id:{token_id}", data
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
