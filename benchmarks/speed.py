"""One stage against its peers on the same file and cores, and against the machine's limits."""

import functools
import importlib.metadata
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks import ik_peer
from benchmarks.demand import Demand, demand_of
from benchmarks.limits import Limits, measure_limits
from benchmarks.processor import describe_processor
from benchmarks.rounds import describe_ratios, rotate
from benchmarks.tables import print_row
from stageline import Coordinator, Sampling
from stageline.cli.timers import time_one_stream, time_streams
from stages.checkpoints.formats import open_model

IK, LLAMA = "ik_llama.cpp", "llama.cpp"
IkProgram = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="ik_llama.cpp's llama-batched-bench."),
]
_STREAM_PROMPT = 16  # as in `time_streams`

Run = Callable[[], list[float]]  # tokens per second, in the order of `measure`


@dataclass(frozen=True)
class Workload:
    prompt: int = 256
    new_tokens: int = 32
    streams: int = 0  # that decode together, in a run of their own
    stream_tokens: int = 16
    # ik_llama.cpp's program repeats one token, and so meets only a few of a model's experts. With
    # this, the single stream of every engine does the same. Otherwise their tokens are random.
    is_one_token: bool = False


class Figure(NamedTuple):
    """One kind of work. Each list has an entry for each round."""

    what: str
    demand: Demand
    rates: list[float]  # tokens per second
    peer_rates: dict[str, list[float]]  # by the peer's name
    limits: list[Limits]

    def ratios(self, peer: str) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.rates, self.peer_rates[peer])]

    @property
    def memory_share(self) -> float:
        return self._share(lambda limits: self.demand.memory_bytes / limits.memory_bytes)

    @property
    def arithmetic_share(self) -> float:
        _, floats, whole = self.demand
        return self._share(lambda top: floats / top.float_products + whole / top.byte_products)

    def _share(self, least_s: Callable[[Limits], float]) -> float:
        return statistics.median(r * least_s(top) for r, top in zip(self.rates, self.limits))


def measure(
    model: str,
    workload: Workload,
    threads: int,
    rounds: int,
    peers: Sequence[str] = (),
    ik: Path | None = None,
    random_weights: str | None = None,
) -> list[Figure]:
    """Prefill, decode, and perhaps decode of many streams. `ik` is the program of that peer."""
    prompt, streams = workload.prompt, workload.streams
    limits = []
    with ExitStack() as stack:
        runs = {}
        if ik is not None and IK in peers:
            runs[IK] = _open_ik(ik, model, workload, threads)
        if LLAMA in peers:
            runs[LLAMA] = _open_llama(stack, model, workload, threads)
        llm = stack.enter_context(
            Coordinator(
                model,
                device="cpu",
                stages=1,
                threads=threads,
                prefix_cache=False,
                speculate="off",
                random_weights=random_weights,
            )
        )
        time_alone = _time_one_token if workload.is_one_token else time_one_stream

        def ours() -> list[float]:
            limits.append(measure_limits(threads))
            rates = list(time_alone(llm, prompt, workload.new_tokens))
            return rates + ([time_streams(llm, streams, workload.stream_tokens)] if streams else [])

        time_alone(llm, min(prompt, 256), 4)  # to warm up
        mine, *theirs = rotate([ours, *runs.values()], rounds)
        chunk = min(prompt, llm.status().chunk)
    checkpoint = open_model(model, random_weights=random_weights).checkpoint
    demand = functools.partial(demand_of, checkpoint)
    demands = {
        f"prefill of {prompt:,}": demand(chunk, prompt / 2, True, workload.is_one_token),
        "decode": demand(1, prompt + workload.new_tokens / 2, False),
    }
    if streams:
        keys = _STREAM_PROMPT + workload.stream_tokens
        demands[f"decode of {streams} streams"] = demand(streams, keys, False)
    return [
        Figure(
            what,
            asked,
            [rates[index] for rates in mine],
            {peer: [rates[index] for rates in results] for peer, results in zip(runs, theirs)},
            limits,
        )
        for index, (what, asked) in enumerate(demands.items())
    ]


def _time_one_token(llm: Coordinator, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    bias = {ik_peer.TOKEN_ID: 100.0}
    sampling = Sampling(max_tokens=new_tokens + 1, temperature=0, ignore_eos=True, logit_bias=bias)
    done = llm.generate([ik_peer.TOKEN_ID] * prompt_tokens, sampling)
    return prompt_tokens / done.prefill_s, new_tokens / done.decode_s


def _open_ik(program: Path, gguf: str, workload: Workload, threads: int) -> Run:
    peer, streams = ik_peer.IkPeer(program, gguf, threads), workload.streams

    def run() -> list[float]:
        rates = list(peer.time_streams(1, workload.prompt, workload.new_tokens))
        if streams:
            rates.append(peer.time_streams(streams, _STREAM_PROMPT, workload.stream_tokens)[1])
        return rates

    return run


def _open_llama(stack: ExitStack, gguf: str, workload: Workload, threads: int) -> Run:
    from benchmarks.peer import Peer  # the other figures need no llama.cpp

    streams, context = workload.streams, workload.prompt + 2 * workload.new_tokens
    token_id = ik_peer.TOKEN_ID if workload.is_one_token else None
    alone = stack.enter_context(Peer(gguf, threads, context=context))
    together = stack.enter_context(Peer(gguf, threads, streams, context=256)) if streams else None
    for peer in filter(None, (alone, together)):
        peer.time_streams(1, min(workload.prompt, 16), 4)  # to warm up

    def run() -> list[float]:
        rates = list(alone.time_streams(1, workload.prompt, workload.new_tokens, token_id))
        if together is not None:
            rates.append(together.time_streams(streams, _STREAM_PROMPT, workload.stream_tokens)[1])
        return rates

    return run


def describe_setup(threads: int, peers: Sequence[str]) -> str:
    lines = [f"{describe_processor()} Threads for each engine: {threads}."]
    if IK in peers:
        lines.append(
            f"{IK}: each figure is the better of llama-batched-bench's with and without -rtr."
        )
    if LLAMA in peers:
        lines.append(f"{LLAMA}: llama-cpp-python {importlib.metadata.version('llama-cpp-python')}.")
    return "\n".join(lines)


def columns(peers: Sequence[str]) -> list[str]:
    against = [name for peer in peers for name in (peer, "ratio (range)")]
    return ["tokens/s", *against, "GB/s (of limit)", "GOP/s (of limit)"]


def describe(figure: Figure, peers: Sequence[str]) -> list[str]:
    """Cells under `columns`. A multiplication and its addition are two operations."""
    rate, demand = statistics.median(figure.rates), figure.demand
    operations = 2 * (demand.float_products + demand.byte_products)
    return [
        f"{rate:.1f}",
        *(cell for peer in peers for cell in _describe_peer(figure, peer)),
        f"{rate * demand.memory_bytes / 1e9:.1f} ({figure.memory_share:.0%})",
        f"{rate * operations / 1e9:.0f} ({figure.arithmetic_share:.0%})",
    ]


def _describe_peer(figure: Figure, peer: str) -> tuple[str, str]:
    if peer not in figure.peer_rates:
        return "", ""
    rate = statistics.median(figure.peer_rates[peer])
    return f"{rate:.1f}", describe_ratios(figure.ratios(peer))


def describe_limits(figures: Iterable[Figure]) -> str:
    rounds = [limits for figure in figures for limits in figure.limits]
    memory, floats, whole = (statistics.median(each) / 1e9 for each in zip(*rounds))
    return (
        f"Median limits: {memory:.1f} GB/s from memory, {2 * floats:.0f} GOP/s in float32, "
        f"{2 * whole:.0f} GOP/s in 8 bits."
    )


def main(
    gguf: str,
    ik: IkProgram = None,
    threads: int = 2,
    prompt: int = 256,
    streams: int = 16,
    rounds: int = 5,
) -> None:
    peers = [IK, LLAMA] if ik else [LLAMA]
    print(f"{describe_setup(threads, peers)}\n")
    figures = measure(gguf, Workload(prompt, streams=streams), threads, rounds, peers, ik)
    print_row("work", *columns(peers), is_heading=True)
    for figure in figures:
        print_row(figure.what, *describe(figure, peers))
    print(f"\n{describe_limits(figures)}")


if __name__ == "__main__":
    typer.run(main)
