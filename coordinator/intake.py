"""Checks a prompt and its sampling, in the caller's thread, and makes a Job of them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from coordinator.chat_reply import chat_readers
from coordinator.grammars import Grammars
from coordinator.job import Job
from coordinator.planning.planner import Plan
from coordinator.request import Request
from coordinator.sampling import Sampling
from coordinator.steering import Steerer, suppressing
from coordinator.text.conversation import ChatPrompt, encode_chat
from coordinator.text.formats.format import Turn
from coordinator.text.lark import Rules
from coordinator.text.reply import ReplyText
from coordinator.text.template import Message
from coordinator.text.tokenizer import Tokenizer
from stages.checkpoints.generation import GenerationConfig
from stages.errors import StagelineError
from stages.step import Steering

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Intake:
    tokenizer: Tokenizer | None
    vocab_size: int
    stop_token_ids: frozenset[int]
    plan: Plan  # the first, whose longest sequence every later one holds too
    rope_switch: int | None
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    _grammars: Grammars = field(default_factory=Grammars, init=False, repr=False, compare=False)

    def job(self, prompt: Prompt, sampling: Sampling | None) -> Job:
        sampling = Sampling() if sampling is None else sampling
        if not isinstance(sampling, Sampling):
            raise StagelineError(f"Expected Sampling(...), not {sampling!r:.80}.")
        if self.generation.sampler and not sampling.sets_sampler:
            sampling = sampling.model_copy(update=self.generation.sampler)
        if sampling.stop:
            self._need_tokenizer("Stop strings")
        given = self._tokens(prompt)
        self._check_length(len(given), sampling.max_tokens != 0 and not sampling.overhang)
        token_ids = self._checked(given)  # only now, because millions would take seconds
        limit = self.plan.longest_sequence + sampling.overhang
        max_tokens = limit if sampling.max_tokens is None else sampling.max_tokens
        stop_token_ids = frozenset(self._checked(sampling.stop_token_ids))
        turn = prompt.turn if isinstance(prompt, ChatPrompt) else None
        request = Request(
            token_ids,
            max_length=min(len(token_ids) + max_tokens, limit),
            pick=sampling.pick(self.vocab_size)._replace(steering=self._suppression),
            uniform_at=sampling.uniforms(),
            stop_token_ids=stop_token_ids.union(() if sampling.ignore_eos else self.stop_token_ids),
            scores_prompt=sampling.echo and sampling.wants_logprobs,
            rope_switch=self.rope_switch,
            steer=self._steerer(token_ids, sampling, turn),
            cache_salt=sampling.cache_salt.encode(errors="surrogatepass"),
        )
        if self.tokenizer is None:
            return Job(request, sampling, None)
        if turn is None or sampling.echo:
            return Job(request, sampling, ReplyText(self.tokenizer, token_ids, sampling.stop))
        return Job(request, sampling, *chat_readers(self.tokenizer, token_ids, sampling, turn))

    def jobs(
        self, prompts: Iterable[Prompt], sampling: Sampling | Sequence[Sampling] | None
    ) -> list[Job]:
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise StagelineError(
                f"Expected a list of prompts, not {prompts!r:.80}; put it in a list."
            )
        prompts = list(prompts)
        each: Any = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(each) != len(prompts):
            raise StagelineError(
                f"There are {len(prompts)} prompts and {len(each)} Sampling objects; "
                "give one for all or one for each."
            )
        jobs = []
        for index, (prompt, own) in enumerate(zip(prompts, each)):
            try:
                jobs.append(self.job(prompt, own))
            except StagelineError as error:
                raise StagelineError(f"Prompt {index}: {error}") from None
        return jobs

    def chat_prompt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        tokenizer = self._need_tokenizer("Chat messages")
        for name in variables.keys() & Sampling.model_fields:
            raise StagelineError(
                f"{name} would go to the chat template and change nothing; "
                f"pass Sampling({name}={variables[name]!r:.40}) after the messages."
            )
        return encode_chat(tokenizer, messages, variables, self.plan.context)

    def _steerer(self, prompt: list[int], sampling: Sampling, turn: Turn | None) -> Steerer | None:
        self._checked(sampling.logit_bias or ())
        schema, matcher = sampling.reply_schema, None
        if schema is not None or (turn is not None and turn.tools.needs_grammar):
            tokenizer = self._need_tokenizer("JSON replies")
            if sampling.ignore_eos:
                raise StagelineError("A tool call has to end, so it cannot go with ignore_eos.")
            markers = tokenizer.marker_ids(() if turn is None else turn.format.markers)
            rules = Rules(markers)
            answer = None if schema is None else rules.json(schema)
            source = rules.source(answer or "" if turn is None else turn.grammar(rules, answer))
            vocabulary = (tokenizer, self.vocab_size, self.stop_token_ids, (*markers.values(),))
            matcher = self._grammars.matcher(source, *vocabulary)
        return Steerer.if_needed(prompt, sampling, matcher, self._suppressed)

    @cached_property
    def _suppressed(self) -> list[int]:
        return sorted(i for i in self.generation.suppress_tokens if 0 <= i < self.vocab_size)

    @cached_property
    def _suppression(self) -> Steering | None:
        return suppressing(self._suppressed)

    def _tokens(self, prompt: Prompt) -> list[Any]:
        if isinstance(prompt, str):
            tokenizer = self._need_tokenizer("Text prompts")
            tokenizer.refuse_huge(prompt, self.plan.context)
            return tokenizer.encode_prompt(prompt)
        if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
            raise StagelineError(f"The prompt is {prompt!r:.80}; give text or a list of token ids.")
        return list(prompt)

    def _checked(self, items: Iterable[Any]) -> list[int]:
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

    def _need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise StagelineError(
                f"{what} need a tokenizer, and this model has none that can be read. Give token "
                "ids, or name a tokenizer.json or GGUF file with the tokenizer setting."
            )
        return self.tokenizer
