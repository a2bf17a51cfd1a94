"""What OpenAI's completions and chat completions share: n choices, in chunks or all at once."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, ClassVar

from pydantic import Field

from coordinator.frontend.prompt_reader import Prompt
from coordinator.sampling import Sampling
from coordinator.streams import AsyncStream
from coordinator.text.constraints.schemas import read_response_format
from coordinator.text.tokenizer import Tokenizer
from stageline.server.apis.exchange import Events, Exchange, data_event, new_id
from stageline.server.apis.model import Model
from stageline.server.apis.replies import Replies
from stageline.server.body import Json, member
from stageline.server.encoding import Items, json_pieces
from stageline.server.errors import describe_error
from stages.errors import StagelineError

MAX_N = 128
_FORMATS = ("json_object", "json_schema", "structured_outputs")


class Choices(Exchange):
    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # the `object` of a whole reply, and of a chunk
    nothing: ClassVar[Json]  # what a piece with no text has in its place
    has_one_prompt: ClassVar[bool]  # if so, what tells of it is beside the choices, not in each

    n: int = Field(default=1, ge=1, le=MAX_N)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    response_format: Any = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    stream_options: Json = Field(default_factory=dict)

    def model_post_init(self, context: Any) -> None:
        self.ignore_others("stream_options", "include_usage")
        member(self.stream_options, "include_usage", bool, False)
        if self.stream and self.prompt_logprobs is not None:
            raise StagelineError("A stream has no place for prompt_logprobs. Leave one out.")

    @property
    def num_replies(self) -> int:
        return self.n

    @property
    def token_limit(self) -> int | None:
        """The newer field wins, unless it is -1, which sets nothing."""
        given = [own for own in (self.max_completion_tokens, self.max_tokens) if own is not None]
        return min(given, key=lambda own: own == -1, default=None)

    def plan(
        self, llm: Model, defaults: Mapping[str, Any] | None = None
    ) -> tuple[list[Prompt], list[Sampling]]:
        return self.make_prompts(llm), self.sampling_over(defaults or {}).choices(self.n)

    def sampling_over(self, defaults: Mapping[str, Any]) -> Sampling:
        """`defaults` are Sampling's fields, for whatever the request does not set."""
        own = self.own_options() | self.options(prompt_logprobs=self.prompt_logprobs)
        own |= read_response_format(self.response_format)
        if self.response_format is not None or own.keys() & _FORMATS:
            own = dict.fromkeys(_FORMATS) | own  # the request's format replaces a default one
        return Sampling(**self.usual_options() | dict(defaults) | own)

    def usual_options(self) -> Json:
        """Sampling's fields as the API has them where nobody sets them."""
        return {}

    @abstractmethod
    def own_options(self) -> Json:
        """Those of Sampling's fields that the request sets, apart from the reply's format."""

    @abstractmethod
    def make_prompts(self, llm: Model) -> list[Prompt]: ...

    @abstractmethod
    def pieces(self, replies: Replies, is_live: bool) -> AsyncIterator[Json]:
        """The choice of each chunk. The columns of its log-probabilities are Items."""

    @abstractmethod
    def split(self, piece: Json) -> Iterator[tuple[str, Any]]:
        """What a piece adds to its choice, each with its kind."""

    @abstractmethod
    def joined(self, added: Mapping[str, list[Any]]) -> Json:
        """The choice of a whole reply, from all that was added of each kind."""

    async def whole(self, replies: Replies) -> Json:
        added: list[dict[str, list[Any]]] = [defaultdict(list) for _ in replies.streams]
        tables: list[dict[str, Items]] = [defaultdict(Items) for _ in replies.streams]
        async for piece in self.pieces(replies, is_live=False):
            for kind, value in (*self.split(piece), ("finish_reason", piece["finish_reason"])):
                added[piece["index"]][kind] += [value] if value else []
            for name, column in (piece["logprobs"] or {}).items():
                tables[piece["index"]][name] += column
        choices = (
            {"index": index, **self.joined(own), "logprobs": table or None}
            | {"finish_reason": own["finish_reason"][0]}
            | self.token_ids(replies.completion(index).token_ids)
            | ({} if self.has_one_prompt else self._about_prompt(replies, index))
            for index, (own, table) in enumerate(zip(added, tables))
        )
        more = self._about_prompt(replies, 0) if self.has_one_prompt else {}
        return self._head(replies, 0) | {"choices": choices, "usage": _usage(replies)} | more

    def events(self, replies: Replies) -> Events:
        has_usage = self.stream_options.get("include_usage")
        head = self._head(replies, 1) | ({"usage": None} if has_usage else {})
        unbegun, unfinished = {*range(self.num_replies)}, {*range(self.num_replies)}

        def chunk(piece: Json) -> bytes:
            outer, index = head, piece["index"]
            if self.return_token_ids and index in unbegun:
                unbegun.remove(index)
                about = self._about_prompt(replies, index)
                outer, piece = (
                    (head | about, piece) if self.has_one_prompt else (head, piece | about)
                )
            if piece["finish_reason"]:
                unfinished.remove(index)
            if not piece["logprobs"]:
                return data_event(outer | {"choices": [piece]})
            return b"".join((b"data: ", *json_pieces(outer | {"choices": iter([piece])}), b"\n\n"))

        async def written() -> AsyncIterator[bytes]:
            try:
                async for piece in self.pieces(replies, is_live=True):
                    yield chunk(piece)
                if has_usage:
                    yield data_event(head | {"choices": [], "usage": _usage(replies)})
            except StagelineError as error:
                unfinished.clear()
                yield data_event(describe_error(error))
            yield b"data: [DONE]\n\n"

        return Events(written(), lambda: chunk(self.piece(min(unfinished))) if unfinished else b"")

    def piece(self, index: int, **fields: Any) -> Json:
        """With no fields, it adds nothing to its choice."""
        empty = {"index": index, **self.nothing, "logprobs": None, "finish_reason": None}
        return empty | self.token_ids([]) | fields

    def token_ids(self, token_ids: list[int]) -> Json:
        return {"token_ids": token_ids} if self.return_token_ids else {}

    def _about_prompt(self, replies: Replies, index: int) -> Json:
        """vLLM's fields, for the prompt of this choice."""
        about: Json = {}
        first = replies.streams[index - index % self.n]
        if self.return_token_ids:
            about["prompt_token_ids"] = first.prompt_ids
        if self.prompt_logprobs is not None:
            about["prompt_logprobs"] = _prompt_logprobs(replies.tokenizer, first)
        return about

    def _head(self, replies: Replies, kind: int) -> Json:
        return {
            "id": new_id(self.id_prefix),
            "object": self.kinds[kind],
            "created": replies.created,
            "model": replies.model,
        }


def _usage(replies: Replies) -> Json:
    prompt, cached, generated, reasoning = replies.usage()
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def _prompt_logprobs(tokenizer: Tokenizer | None, stream: AsyncStream) -> Iterator[Json | None]:
    """A token that is not among its own alternatives has no rank."""
    yield None
    for token_id, score in zip(stream.prompt_ids[1:], stream.prompt_scores):
        ranks = {other: rank for rank, (other, _) in enumerate(score.top, 1)}
        yield {
            str(own): {
                "logprob": logprob,
                "rank": ranks.get(own),
                "decoded_token": spell(tokenizer, own)[0],
            }
            for own, logprob in {token_id: score.logprob, **dict(score.top)}.items()
        }


def spell(tokenizer: Tokenizer | None, token_id: int, is_first: bool = False) -> tuple[str, bytes]:
    """A token's name and bytes. One that is no text of its own still gets a name of its own."""
    data = tokenizer.token_bytes(token_id, is_first) if tokenizer else b""
    try:
        return data.decode() or f"token_id:{token_id}", data
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
