"""/v1/completions"""

import asyncio
import codecs
import copy
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, ClassVar

from pydantic import Field, field_validator

from coordinator.frontend.prompt_reader import Prompt
from coordinator.results import Delta
from coordinator.streams import AsyncStream
from coordinator.text.tokenizer import Tokenizer
from stageline.server.apis.choices import Choices, spell
from stageline.server.apis.model import Model
from stageline.server.apis.replies import Replies
from stageline.server.body import Json, unsupported
from stageline.server.encoding import Items
from stages.errors import StagelineError
from stages.step import MAX_TOP

MAX_REPLIES = 1024  # prompts times n
_DEFAULT_MAX_TOKENS = 16  # OpenAI's
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_ROWS_AT_ONCE = 32  # and then other requests get a turn


class Completions(Choices):
    id_prefix, kinds = "cmpl-", ("text_completion", "text_completion")
    nothing: ClassVar[Json] = {"text": ""}
    has_one_prompt = False

    prompt: Any
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP)
    best_of: int | None = None
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _read_false(cls, value: Any) -> Any:
        return None if value is False else value  # as 0, it would ask for them

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", self.best_of)
        if self.num_replies > MAX_REPLIES:
            raise StagelineError(
                f"The prompts times n come to {self.num_replies:,}, and the limit is "
                f"{MAX_REPLIES:,}. Send them in several requests."
            )

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_several else [prompt]

    @property
    def num_replies(self) -> int:
        return len(self.prompts) * self.n

    def usual_options(self) -> Json:
        return {"max_tokens": _DEFAULT_MAX_TOKENS if self.token_limit is None else None}

    def own_options(self) -> Json:
        return self.options(
            max_tokens=self.token_limit,
            echo=self.echo,
            logprobs=self.logprobs is not None,
            top_logprobs=self.logprobs,
        )

    def make_prompts(self, llm: Model) -> list[Prompt]:
        has_text = any(isinstance(own, str) for own in self.prompts)
        gets_bos = has_text and llm.tokenizer and llm.tokenizer.with_prefix([])
        if gets_bos and not self.add_special_tokens:
            raise StagelineError("add_special_tokens=False needs token ids, which /tokenize gives.")
        return self.prompts

    async def pieces(self, replies: Replies, is_live: bool) -> AsyncIterator[Json]:
        tables: dict[int, _Table] = {}  # by choice
        prompts: dict[int, _Table] = {}  # each as it is after its prompt's rows
        async for index, delta in replies.deltas():
            logprobs = None
            if self.logprobs is not None:
                if (first := index - index % self.n) not in prompts:
                    prompts[first] = _Table(replies.tokenizer)
                    if self.echo:
                        await prompts[first].add_prompt(replies.streams[first])
                if index not in tables:
                    tables[index] = prompts[first].copy()
                logprobs = tables[index].take_rows(delta)
            if delta.text or logprobs or delta.finish_reason or self.return_token_ids:
                yield self.piece(
                    index,
                    text=delta.text,
                    logprobs=logprobs,
                    finish_reason=delta.finish_reason,
                    **self.token_ids(delta.token_ids),
                )

    def split(self, piece: Json) -> Iterator[tuple[str, Any]]:
        yield "text", piece["text"]

    def joined(self, added: Mapping[str, list[Any]]) -> Json:
        return {"text": "".join(added["text"])}


class _Table:
    """One choice's log-probabilities, with the place of each token in its text."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset, self._is_first = 0, False
        self._columns = {name: Items() for name in _COLUMNS}

    def copy(self) -> "_Table":
        other = copy.copy(self)
        other._utf8 = copy.copy(self._utf8)
        other._columns = {name: Items(column) for name, column in self._columns.items()}
        return other

    async def add_prompt(self, stream: AsyncStream) -> None:
        tokenizer, (first, *rest) = self._tokenizer, stream.prompt_ids
        is_bos = tokenizer is not None and tokenizer.adds_bos and first == tokenizer.bos_id
        self._is_first = True
        self._add(first, None, {}, is_shown=not is_bos)
        for index, (token_id, score) in enumerate(zip(rest, stream.prompt_scores), 1):
            self._add(token_id, score.logprob, dict(score.top), is_shown=True)
            if index % _ROWS_AT_ONCE == 0:
                await asyncio.sleep(0)

    def take_rows(self, delta: Delta) -> dict[str, Items]:
        """Those of this delta, after any that have not been taken yet."""
        tokenizer, tops = self._tokenizer, delta.top_logprobs or [{}] * len(delta.token_ids)
        for token_id, logprob, top in zip(delta.token_ids, delta.logprobs or (), tops):
            self._add(token_id, logprob, top, not (tokenizer and token_id in tokenizer.framing_ids))
        columns, self._columns = self._columns, {name: Items() for name in _COLUMNS}
        return columns

    def _add(
        self, token_id: int, logprob: float | None, top: Mapping[int, float], is_shown: bool
    ) -> None:
        name, data = spell(self._tokenizer, token_id, self._is_first)
        named: dict[str, float] = {}
        if logprob is not None:  # the token itself is always among its alternatives
            for other, value in {**top, token_id: logprob}.items():
                named.setdefault(spell(self._tokenizer, other, self._is_first)[0], value)
        for column, item in zip(
            self._columns.values(), (name, logprob, named or None, self._offset)
        ):
            column.add(item)
        if is_shown:
            self._offset += len(self._utf8.decode(data))
            self._is_first = False
