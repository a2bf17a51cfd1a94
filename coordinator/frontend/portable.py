"""A reply as plain data, from which any coordinator of its model goes on with the same bits."""

import json
from array import array
from typing import Any, NamedTuple

from coordinator.sampling import Sampling
from coordinator.scheduler.request import Request
from coordinator.text.constraints.pool import GrammarText

# These shape the text or the grammar, or each reply has its own in its Position.
_LEFT_OUT = {"stop", "json_schema", "seed"}


class Terms(NamedTuple):
    """What the replies to one request have in common."""

    sampling: Sampling
    grammar: GrammarText | None

    def pack(self) -> str:
        names = self.sampling.model_fields_set - _LEFT_OUT
        return json.dumps([{name: getattr(self.sampling, name) for name in names}, self.grammar])

    @classmethod
    def unpack(cls, text: str) -> "Terms":
        """The fields are not checked again: a server's salt may make one longer than a user's."""
        fields, grammar = json.loads(text)
        if bias := fields.get("logit_bias"):
            fields["logit_bias"] = {int(token_id): offset for token_id, offset in bias.items()}
        if grammar is not None:
            sources, marker_ids = grammar
            grammar = GrammarText(tuple(map(tuple, sources)), tuple(marker_ids))
        return cls(Sampling.model_construct(**fields), grammar)


class Position(NamedTuple):
    """How far one reply has come. Penalties, bans and a grammar's state follow from its tokens."""

    token_ids: list[int]
    num_prompt: int
    max_length: int
    seed: int
    scores_prompt: bool
    num_scored: int

    @classmethod
    def of(cls, request: Request) -> "Position":
        return cls._make(getattr(request, name) for name in cls._fields)

    def restore(self, request: Request) -> None:
        """Onto a new request for the same prompt."""
        request.token_ids += self.token_ids[self.num_prompt :]
        request.max_length = min(request.max_length, self.max_length)
        request.seed, request.num_scored = self.seed, self.num_scored
        request.update_rope_variant()

    def pack(self) -> tuple[Any, ...]:
        """For msgpack, whose integers are too short for some seeds."""
        packed = {"token_ids": array("i", self.token_ids).tobytes(), "seed": hex(self.seed)}
        return tuple((self._asdict() | packed).values())

    @classmethod
    def unpack(cls, packed: list[Any]) -> "Position":
        token_ids, num_prompt, max_length, seed, *scoring = packed
        return cls(array("i", token_ids).tolist(), num_prompt, max_length, int(seed, 16), *scoring)
