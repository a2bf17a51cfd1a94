"""Turns a prompt into token ids that the model has, and has room for."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from coordinator.sampling import Sampling
from coordinator.text.size import check_text_size
from coordinator.text.tokenizer import Tokenizer
from stages.errors import StagelineError

Prompt = str | Sequence[int]


class Room(Protocol):
    """How long a sequence may be, as a Plan has it."""

    @property
    def context(self) -> int: ...

    @property
    def kv_tokens(self) -> int: ...

    @property
    def longest_sequence(self) -> int: ...


@dataclass(frozen=True)
class PromptReader:
    tokenizer: Tokenizer | None
    vocab_size: int
    plan: Room

    def read(self, prompt: Prompt, sampling: Sampling) -> list[Any]:
        """Its length is checked, but not yet its items, because millions would take seconds."""
        most, num_leading = self._most_kept(sampling), 0
        if isinstance(prompt, str):
            tokenizer = self.need_tokenizer("Text prompts")
            (check_text_size if most else tokenizer.refuse_huge)(prompt, self.plan.context)
            given, num_leading = tokenizer.encode_prompt(prompt), len(tokenizer.with_prefix([]))
        elif isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
            raise StagelineError(f"The prompt is {prompt!r:.80}; give text or a list of token ids.")
        else:
            given = list(prompt)
        if most and len(given) > most:  # a text keeps its BOS
            num_leading = min(num_leading, most - 1)
            del given[num_leading : num_leading + len(given) - most]
        self._check_length(len(given), sampling.max_tokens != 0 and not sampling.overhang)
        return given

    def _most_kept(self, sampling: Sampling) -> int | None:
        """Of a prompt's tokens. A `max_tokens` that could never fit is no reason to drop any."""
        if sampling.truncate_prompt_tokens != -1:
            return sampling.truncate_prompt_tokens
        longest, wanted = self.plan.longest_sequence, sampling.max_tokens
        if wanted is None or wanted >= longest:
            wanted = max(1, sampling.min_tokens)
        return max(1, longest - wanted)

    def checked(self, items: Iterable[Any]) -> list[int]:
        token_ids = []
        for item in items:
            try:
                token_ids.append(operator.index(item))
            except TypeError:
                raise StagelineError(
                    f"{item!r:.80} is not a token id; give text or a flat list of whole numbers."
                ) from None
            if not 0 <= token_ids[-1] < self.vocab_size:
                raise StagelineError(
                    f"The token id {token_ids[-1]} is outside the model's vocabulary; use ids from "
                    f"0 to {self.vocab_size - 1}."
                )
        return token_ids

    def _check_length(self, length: int, needs_room: bool) -> None:
        if length == 0:
            raise StagelineError("The prompt has no tokens; give at least one.")
        for name, limit in (("context", self.plan.context), ("kv_tokens", self.plan.kv_tokens)):
            if length + needs_room > limit:
                raise StagelineError(
                    f"The prompt has {length} tokens, and {name}={limit} has room for "
                    f"{limit - needs_room}{' before the reply' * needs_room}. "
                    f"Shorten the prompt or raise {name}."
                )

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise StagelineError(
                f"{what} need a tokenizer, and this model has none that can be read. Give token "
                "ids, or name a tokenizer.json or GGUF file with the tokenizer setting."
            )
        return self.tokenizer
