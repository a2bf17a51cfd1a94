"""One model as a front knows it. During a rolling update there are two."""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from coordinator.deployment.fingerprint import is_same_model
from coordinator.frontend.input_processor import InputProcessor
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.frontend.prompt_reader import Prompt
from coordinator.sampling import Sampling
from coordinator.streams import AsyncStream
from coordinator.text.chat.template import Message
from coordinator.text.tokenizer import pack_tokenizer, unpack_tokenizer
from stageline.fleet.messages import Profile
from stages.checkpoints.config.generation import GenerationConfig

# It takes a request's replies, prompt by prompt, and the number of them to each prompt.
SubmitChoices = Callable[["Edition", Sequence[OutputProcessor], int], None]


def pack_text_side(inputs: InputProcessor) -> str:
    """All that a front needs to make requests and text, so that it reads no file of the model."""
    generation = (dict(inputs.generation.sampler), sorted(inputs.generation.suppress_tokens))
    tokenizer = inputs.tokenizer and pack_tokenizer(inputs.tokenizer)
    return json.dumps([tokenizer, inputs.vocab_size, sorted(inputs.stop_token_ids), *generation])


@dataclass
class _Room:
    context: int
    kv_tokens: int

    @property
    def longest_sequence(self) -> int:
        return min(self.context, self.kv_tokens)


class Edition:
    """The server's `Model`, for replicas with the same weights, tokenizer and template."""

    def __init__(self, profile: Profile, text_side: str, submit: SubmitChoices) -> None:
        tokenizer, self.vocab_size, stop_ids, sampler, suppressed = json.loads(text_side)
        self.tokenizer = None if tokenizer is None else unpack_tokenizer(tokenizer)
        self._profile, self._submit = profile, submit
        self._room = _Room(profile.context, profile.kv_tokens)
        generation = GenerationConfig(sampler, frozenset(suppressed))
        self._inputs = InputProcessor(
            self.tokenizer, self.vocab_size, frozenset(stop_ids), self._room, None, generation
        )

    @property
    def context(self) -> int:
        return self._room.context

    def is_of(self, profile: Profile) -> bool:
        own = self._profile
        is_alike = (own.text_hash, own.kv_dtype) == (profile.text_hash, profile.kv_dtype)
        return is_alike and bool(is_same_model(own.fingerprint, profile.fingerprint))

    def fit(self, profiles: Sequence[Profile]) -> None:
        """New requests are held to what each of these replicas could take over."""
        self._room.context = min(own.context for own in profiles)
        self._room.kv_tokens = min(own.kv_tokens for own in profiles)

    def chat_prompt(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        return self._inputs.chat_prompt(messages, variables)

    def astream_choices(
        self, prompts: Sequence[Prompt], choices: Sequence[Sampling], abandoned: threading.Event
    ) -> list[AsyncStream]:
        outputs, together = self._inputs.choices(prompts, choices, abandoned), list[Any]()
        streams = [AsyncStream(self, together.extend, output) for output in outputs]
        self._submit(self, together, len(choices))
        return streams

    def close(self) -> None:
        self._inputs.close()
