"""stageline llama2c: the flags, the random numbers and the output of llama2.c's `run`."""

import codecs
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer

from coordinator.coordinator import Coordinator
from coordinator.results import Completion
from coordinator.sampling import Sampling
from coordinator.settings import Settings
from coordinator.text.tokenizer import Tokenizer
from coordinator.text.tokenizers.llama2c import BOS, EOS
from stageline.cli.loading import open_coordinator
from stageline.cli.options import Model, with_flags
from stageline.terminal import note, show
from stages.errors import StagelineError

_MASK = (1 << 64) - 1
_DROPPED = {bytes([byte]) for byte in (*range(9), *range(14, 32), 127)}  # ASCII controls


def xorshift_star(state: int) -> Iterator[float]:
    while True:
        state ^= state >> 12
        state ^= state << 25 & _MASK
        state ^= state >> 27
        yield ((state * 0x2545F4914F6CDD1D & _MASK) >> 40) / (1 << 24)


class _Turn(Sampling):
    overhang: ClassVar[int] = 1
    numbers: Any = ()  # one for each sampled position

    def uniforms(self) -> Sequence[float]:
        return self.numbers


class _Transcript:
    """The tokens so far, printed as llama2.c prints them."""

    def __init__(
        self, llm: Coordinator, tokenizer: Tokenizer, turn: _Turn, seed: int, steps: int
    ) -> None:
        self.token_ids: list[int] = []
        self._llm, self._tokenizer, self._turn = llm, tokenizer, turn
        self._max_length = 1 + steps  # BOS is not counted
        self._numbers = tuple(islice(xorshift_star(seed), steps))  # those not yet used
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    @property
    def is_full(self) -> bool:
        return len(self.token_ids) >= self._max_length

    def add_prompt(self, text: str, is_shown: bool) -> None:
        token_ids = self._tokenizer.encode(text)[: self._max_length - len(self.token_ids) - 1]
        self.token_ids.append(BOS)
        self._extend(token_ids, is_shown)

    def add_reply(self, stop_id: int) -> Completion | None:
        if self.is_full:
            return None
        count = self._max_length - len(self.token_ids)
        sampling = self._turn.replace(
            max_tokens=count, stop_token_ids=[stop_id], numbers=self._numbers
        )
        with self._llm.stream(list(self.token_ids), sampling) as stream:
            for delta in stream:
                self._extend(delta.token_ids, is_shown=delta.finish_reason != "stop")
        self._numbers = self._numbers[count - (self._max_length - len(self.token_ids)) :]
        return stream.completion

    def _extend(self, token_ids: Iterable[int], is_shown: bool) -> None:
        for token_id in token_ids:
            piece = self._tokenizer.token_bytes(token_id, is_first=self.token_ids[-1] == BOS)
            if token_id in (BOS, EOS):
                piece = b"\n%s\n" % piece
            if is_shown and piece not in _DROPPED:
                show(self._utf8.decode(piece))
            self.token_ids.append(token_id)


@with_flags("tokenizer", "chat_template")
def llama2c(
    model: Model,
    *,
    temperature: Annotated[float, typer.Option("-t", help="Temperature; 0 is greedy.")] = 1.0,
    top_p: Annotated[float, typer.Option("-p", help="Top-p; 0 or 1 is off.")] = 0.9,
    seed: Annotated[int, typer.Option("-s", help="Seed; 0 takes the clock.")] = 0,
    steps: Annotated[
        int, typer.Option("-n", help="Tokens to print, with the prompt's; 0 fills the context.")
    ] = 256,
    prompt: Annotated[str | None, typer.Option("-i", help="The prompt.")] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option("-z", "--tokenizer", help="Default: tokenizer.bin, here or beside the model."),
    ] = None,
    mode: Annotated[str, typer.Option("-m", help="generate or chat.")] = "generate",
    system: Annotated[str | None, typer.Option("-y", help="The system prompt, for chat.")] = None,
    settings: Settings,
) -> None:
    """Stand in for llama2.c's run. The same seed prints the same text."""
    if mode not in ("generate", "chat"):
        raise StagelineError(f"There is no mode {mode!r}; use -m generate or -m chat.")
    tokenizer = tokenizer or settings.tokenizer
    if tokenizer is None and model.endswith(".bin") and Path("tokenizer.bin").is_file():
        tokenizer = "tokenizer.bin"
    turn = _Turn(  # llama2.c mends values that are out of range, and so do we
        temperature=max(temperature, 0),
        top_p=top_p if 0 <= top_p <= 1 else 0.9,
        ignore_eos=True,
    )
    with open_coordinator(model, settings.replace(tokenizer=tokenizer)) as llm:
        if llm.tokenizer is None or (llm.tokenizer.bos_id, llm.tokenizer.eos_id) != (BOS, EOS):
            raise StagelineError(
                f"There is no Llama 2 style tokenizer for {model}. Name its tokenizer.bin with -z."
            )
        context = min(llm.status().context, llm.status().kv_tokens)
        transcript = _Transcript(
            llm,
            llm.tokenizer,
            turn,
            seed & _MASK or int(time.time()),
            steps if 0 < steps < context else context,
        )
        if mode == "generate":
            transcript.add_prompt(prompt or "", is_shown=True)
            replies = [transcript.add_reply(stop_id=BOS)]
        else:
            replies = list(_chat(transcript, prompt, system))
        show("\n")
    done = [reply for reply in replies if reply is not None]
    if seconds := sum(reply.prefill_s + reply.decode_s for reply in done):
        note(f"achieved tok/s: {(len(transcript.token_ids) - 1) / seconds:f}")


def _chat(
    transcript: _Transcript, user: str | None, system: str | None
) -> Iterator[Completion | None]:
    if system is None:
        system = _ask("Enter system prompt (optional): ")
    opening = f"<<SYS>>\n{system}\n<</SYS>>\n\n" if system else ""
    while not transcript.is_full:
        if user is None and (user := _ask("User: ")) is None:
            return
        transcript.add_prompt(f"[INST] {opening}{user} [/INST]", is_shown=False)
        show("Assistant: ")
        yield transcript.add_reply(stop_id=EOS)
        if transcript.token_ids[-1] == EOS:
            show("\n")
        user, opening = None, ""


def _ask(question: str) -> str | None:
    """None at the end of the input."""
    show(question)
    line = sys.stdin.buffer.readline().decode("utf-8-sig", errors="replace")
    return line.rstrip("\r\n") if line else None
