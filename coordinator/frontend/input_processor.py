"""Makes a request of a prompt and its sampling, in the caller's thread."""

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import inf
from typing import Any, NamedTuple

from coordinator.frontend.bans import Bans, spellings
from coordinator.frontend.chat_reader import chat_readers
from coordinator.frontend.logits_processor import LogitsProcessor
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.frontend.penalties import Bias
from coordinator.frontend.portable import Position, Terms
from coordinator.frontend.prompt_reader import Prompt, PromptReader, Room
from coordinator.frontend.request_cost import RequestCost
from coordinator.sampling import Sampling
from coordinator.scheduler.request import Request
from coordinator.text.chat.conversation import encode_chat
from coordinator.text.chat.formats.format import Turn
from coordinator.text.chat.prompt import turn_of
from coordinator.text.chat.template import Message
from coordinator.text.constraints.lark import GIVEN, Rules
from coordinator.text.constraints.matcher import Matcher
from coordinator.text.constraints.pool import Grammar, Grammars, GrammarText, check_wanted
from coordinator.text.constraints.structured import grammar_source
from coordinator.text.reply import ReplyText
from coordinator.text.tokenizer import Tokenizer
from stages.checkpoints.config.generation import GenerationConfig
from stages.errors import StagelineError


class _Shared(NamedTuple):
    """What the replies with one Sampling have in common, whatever their prompts and seeds."""

    stop_token_ids: frozenset[int]
    bias: Bias
    bans: Bans | None
    grammar: GrammarText | None = None
    make_matcher: Callable[[], Matcher] | None = None


_Known = dict[tuple[int, int | None], _Shared]  # by the ids of a Sampling and of a grammar's Turn


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer | None
    vocab_size: int
    stop_token_ids: frozenset[int]
    plan: Room  # the first, whose longest sequence every later one holds too
    rope_switch: int | None
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    _grammars: Grammars = field(default_factory=Grammars, init=False, repr=False, compare=False)

    def process(self, prompt: Prompt, sampling: Sampling | None) -> OutputProcessor:
        return self._checked_output(prompt, sampling, {})

    def choices(
        self, prompts: Sequence[Prompt], choices: Sequence[Sampling], abandoned: threading.Event
    ) -> list[OutputProcessor]:
        """Each prompt with each of `Sampling.choices`, within the limit on one request's cost.

        The prompts are all plain, or there is one. Only a prompt's first choice scores it.
        """
        first, given = choices[0], []
        cost = RequestCost(len(choices), first, self._longest(first))
        for prompt in prompts:
            check_wanted(abandoned)
            given.append(self._prompts.read(prompt, first))
            cost.add_prompt(len(given[-1]))
        turn, outputs = turn_of(prompts[0], first.max_tokens != 0), []
        choices = [own.model_copy(update={"max_tokens": cost.max_tokens}) for own in choices]
        given = [*map(self._prompts.checked, given)]
        shared = self._share(first, turn, abandoned)
        for token_ids in given:
            for index, own in enumerate(choices):
                check_wanted(abandoned)
                outputs.append(self._output(token_ids[:], own, turn, shared, may_score=index == 0))
        return outputs

    def process_all(
        self, prompts: Iterable[Prompt], sampling: Sampling | Sequence[Sampling] | None
    ) -> list[OutputProcessor]:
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
        outputs, known = [], _Known()
        for index, (prompt, own) in enumerate(zip(prompts, each)):
            try:
                outputs.append(self._checked_output(prompt, own, known))
            except StagelineError as error:
                raise StagelineError(f"Prompt {index}: {error}") from None
        return outputs

    def resume(
        self, terms: Terms, positions: Iterable[Position]
    ) -> list[tuple[Request, LogitsProcessor | None]]:
        """Replies that another input processor of this model has checked, from where they are."""
        shared = self._share_plain(terms.sampling)
        if terms.grammar is not None:
            shared = self._with_grammar(shared, terms.sampling, terms.grammar, {}, None)
        resumed = []
        for at in positions:
            prompt = at.token_ids[: at.num_prompt]
            request, processor = self._request(prompt, terms.sampling, shared, at.scores_prompt)
            at.restore(request)
            resumed.append((request, processor))
        return resumed

    def chat_prompt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        tokenizer = self._prompts.need_tokenizer("Chat messages")
        for name in variables.keys() & Sampling.model_fields:
            raise StagelineError(
                f"{name} would go to the chat template and change nothing; "
                f"pass Sampling({name}={variables[name]!r:.40}) after the messages."
            )
        return encode_chat(tokenizer, messages, variables, self.plan.context)

    def close(self) -> None:
        """Ends the processes of its grammars."""
        self._grammars.close()

    def _checked_output(
        self, prompt: Prompt, given: Sampling | None, known: _Known
    ) -> OutputProcessor:
        sampling = Sampling() if given is None else given
        if not isinstance(sampling, Sampling):
            raise StagelineError(f"Expected Sampling(...), not {sampling!r:.80}.")
        token_ids = self._prompts.checked(self._prompts.read(prompt, sampling))
        turn = turn_of(prompt, sampling.max_tokens != 0)
        key = (id(given), id(turn) if turn and _needs_grammar(sampling, turn) else None)
        if key not in known:
            known[key] = self._share(sampling, turn, None)
        return self._output(token_ids, sampling, turn, known[key])

    def _output(
        self,
        token_ids: list[int],
        sampling: Sampling,
        turn: Turn | None,
        shared: _Shared,
        may_score: bool = True,
    ) -> OutputProcessor:
        if self.generation.sampler and not sampling.sets_sampler:
            sampling = sampling.model_copy(update=self.generation.sampler)
        request, processor = self._request(token_ids, sampling, shared, may_score)
        if self.tokenizer is None:
            output = OutputProcessor(request, sampling)
        elif turn is None or sampling.echo:
            output = OutputProcessor(
                request, sampling, _raw_text(self.tokenizer, token_ids, sampling)
            )
        else:
            readers = chat_readers(self.tokenizer, token_ids, sampling, turn)
            output = OutputProcessor(request, sampling, *readers)
        output.logits_processor, output.grammar = processor, shared.grammar
        return output

    def _request(
        self, token_ids: list[int], sampling: Sampling, shared: _Shared, may_score: bool
    ) -> tuple[Request, LogitsProcessor | None]:
        limit, processor = self._longest(sampling), None
        max_tokens = limit if sampling.max_tokens is None else sampling.max_tokens
        if shared.make_matcher or shared.bans or sampling.logit_bias or sampling.has_penalties:
            matcher = shared.make_matcher() if shared.make_matcher else None
            processor = LogitsProcessor(len(token_ids), sampling, shared.bias, matcher, shared.bans)
        # Without a LogitsProcessor it is the same at every position.
        logits_edit = shared.bias.logits_edit if shared.bias.offsets else None
        request = Request(
            token_ids,
            max_length=min(len(token_ids) + max_tokens, limit),
            pick=sampling.pick(self.vocab_size)._replace(
                logits_edit=None if processor else logits_edit
            ),
            seed=secrets.randbits(64) if sampling.seed is None else sampling.seed,
            uniforms=sampling.uniforms(),
            stop_token_ids=shared.stop_token_ids,
            scores_prompt=may_score and sampling.num_prompt_top is not None,
            num_prompt_top=min(sampling.num_prompt_top or 0, self.vocab_size),
            rope_switch=self.rope_switch,
            is_edited=processor is not None,
            cache_salt=sampling.cache_salt.encode(errors="surrogatepass"),
            priority=sampling.priority,
        )
        return request, processor

    def _share(
        self, sampling: Sampling, turn: Turn | None, abandoned: threading.Event | None
    ) -> _Shared:
        if sampling.stop:
            self._prompts.need_tokenizer("Stop strings")
        shared = self._share_plain(sampling)
        if not _needs_grammar(sampling, turn):
            return shared
        return self._with_grammar(shared, sampling, *self._grammar(sampling, turn), abandoned)

    def _share_plain(self, sampling: Sampling) -> _Shared:
        stop_ids = frozenset(self._prompts.checked(sampling.stop_token_ids))
        stop_ids = stop_ids.union(() if sampling.ignore_eos else self.stop_token_ids)
        bias = self._suppression
        if sampling.logit_bias:
            self._prompts.checked(sampling.logit_bias)
            bias = Bias({**sampling.logit_bias, **bias.offsets})
        return _Shared(stop_ids, bias, self._bans(sampling, stop_ids))

    def _with_grammar(
        self,
        shared: _Shared,
        sampling: Sampling,
        text: GrammarText,
        labels: Mapping[int, str],
        abandoned: threading.Event | None,
    ) -> _Shared:
        tokenizer = self._prompts.need_tokenizer("Structured replies")
        vocabulary = (tokenizer, self.vocab_size, self.stop_token_ids, text.marker_ids)
        grammar = Grammar(self._grammars.for_tokens(*vocabulary), text.sources, sampling.cache_salt)
        what = "schema" if len(grammar.sources) == 1 else next(iter(sampling.structured_outputs))
        first_mask = self._grammars.compile(grammar, what, abandoned, labels)
        make_matcher = partial(Matcher, self._grammars, grammar, first_mask)
        return shared._replace(grammar=text, make_matcher=make_matcher)

    def _bans(self, sampling: Sampling, stop_ids: frozenset[int]) -> Bans | None:
        if not (sampling.bad_words or sampling.min_tokens):
            return None
        words = sampling.bad_words
        spelt = spellings(self._prompts.need_tokenizer("Bad words"), words) if words else []
        ends = stop_ids | self.stop_token_ids  # the model's own also with ignore_eos, as in vLLM
        ends = frozenset(i for i in ends if sampling.min_tokens and 0 <= i < self.vocab_size)
        spelt = [word for word in spelt if word[-1] < self.vocab_size]
        singles = (word[0] for word in spelt if len(word) == 1)
        if len(ends.union(singles, self._suppression.offsets)) == self.vocab_size:
            raise StagelineError(
                f"min_tokens={sampling.min_tokens} leaves no token to choose, since each is in "
                "stop_token_ids or bad_words. Name fewer."
            )
        return Bans(spelt, sampling.min_tokens, ends)

    def _grammar(self, sampling: Sampling, turn: Turn | None) -> tuple[GrammarText, dict[int, str]]:
        """With the labels of its lines."""
        tokenizer, schema = (
            self._prompts.need_tokenizer("Structured replies"),
            sampling.reply_schema,
        )
        if sampling.ignore_eos:
            raise StagelineError("A tool call has to end, so it cannot go with ignore_eos.")
        markers = tokenizer.marker_ids(() if turn is None else turn.format.markers)
        rules = Rules(markers)
        given = grammar_source(sampling.structured_outputs)
        answer = GIVEN if given else None if schema is None else rules.json(schema)
        source = rules.source(answer or "" if turn is None else turn.grammar(rules, answer))
        sources = (given, ("outer", source)) if given else (("lark", source),)
        return GrammarText(sources, (*markers.values(),)), rules.labels()

    @cached_property
    def _prompts(self) -> PromptReader:
        return PromptReader(self.tokenizer, self.vocab_size, self.plan)

    @cached_property
    def _suppression(self) -> Bias:
        token_ids = (i for i in self.generation.suppress_tokens if 0 <= i < self.vocab_size)
        return Bias(dict.fromkeys(token_ids, -inf))

    def _longest(self, sampling: Sampling) -> int:
        return self.plan.longest_sequence + sampling.overhang


def _raw_text(tokenizer: Tokenizer, prompt: list[int], sampling: Sampling) -> ReplyText:
    hidden_ids = {None: None, True: tokenizer.special_ids, False: ()}[sampling.skip_special_tokens]
    rule = (sampling.min_tokens, sampling.include_stop_str_in_output)
    return ReplyText(tokenizer, prompt, sampling.stop, False, hidden_ids, *rule)


def _needs_grammar(sampling: Sampling, turn: Turn | None) -> bool:
    return sampling.is_structured or (turn is not None and turn.tools.needs_grammar)
