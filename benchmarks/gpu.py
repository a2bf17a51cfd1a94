"""One GPU against its own limits and against transformers, with random weights of a real shape."""

import gc
import json
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import typer

from benchmarks.gpu_baselines import Peer, copy_bandwidth, product_rate
from stageline import Coordinator, Sampling
from stageline.cli.commands.bench import time_one_stream
from stageline.cli.workload import random_prompts
from stages.checkpoints.formats import open_model

_SHAPE = str(Path(__file__).parents[1] / "configs/shapes/llama-3.1-8b")
_TINY = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "bos_token_id": None,
    "eos_token_id": None,
}


@dataclass(frozen=True)
class Workload:
    model: str
    device: str = "cuda:0"
    prompt: int = 4096
    streams: int = 128
    context: int = 1024
    new_tokens: int = 64
    repeats: int = 3  # the best is kept, and the first pays for compiling
    side: int = 8192  # of the square matrices that measure the card

    @property
    def stream_tokens(self) -> int:
        """Early streams decode while later prompts are read, so they need tokens to spare."""
        return self.new_tokens + 2 * (self.streams * self.context // self.prompt) + 2

    def start(self, weights: str, **settings: Any) -> Coordinator:
        gc.collect()
        torch.cuda.empty_cache()
        room = self.streams * (self.context + self.stream_tokens + 16)
        usual: dict[str, Any] = {
            "device": self.device,
            "kernels": "cuda",
            "runtime": "inline",
            "prefix_cache": False,
            "chunk": self.prompt,
            "max_running": self.streams,
            "kv_tokens": room,
            "context": min(room, 4 * self.prompt),
        }
        llm = Coordinator(self.model, random_weights=weights, speculate="off", **usual | settings)
        if any(stage.kernels != "cuda" for stage in llm.status().stages):
            llm.close()
            raise SystemExit("The cuda kernels failed their check, so there is nothing to time.")
        return llm

    def decode(self, llm: Coordinator) -> float:
        return max(time_one_stream(llm, 8, self.new_tokens)[1] for _ in range(self.repeats))

    def rates(self, llm: Coordinator) -> tuple[float, float, float]:
        """One stream, prefill and many streams, in tokens per second."""
        prefill = max(time_one_stream(llm, self.prompt, 0)[0] for _ in range(self.repeats))
        return self.decode(llm), prefill, max(self._together(llm) for _ in range(self.repeats))

    def _together(self, llm: Coordinator) -> float:
        sampling = Sampling(max_tokens=self.stream_tokens, temperature=0, ignore_eos=True)
        prompts = random_prompts(llm, [self.context] * self.streams, seed=1)
        *others, last = [llm.stream(prompt, sampling) for prompt in prompts]
        marks = [
            (llm.status().generated_tokens, time.monotonic())
            for _ in zip(range(self.new_tokens + 1), last)
        ]
        for stream in (*others, last):
            stream.close()
        return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])

    def bits(self, llm: Coordinator, num_others: int) -> tuple[object, object]:
        """One sampled stream's tokens and log-probabilities, with others beside it."""
        prompts = random_prompts(llm, [self.context] * (1 + num_others), seed=2)
        sampling = Sampling(max_tokens=self.new_tokens, seed=0, logprobs=True, ignore_eos=True)
        done = llm.generate_batch(prompts, sampling)[0]
        return done.token_ids, done.logprobs


def measure(work: Workload, runtime: str) -> None:
    checkpoint = open_model(work.model, random_weights="bfloat16").checkpoint
    layers = range(checkpoint.spec.num_layers)
    read_bytes = sum(t.num_bytes for name, t in checkpoint.tensors.items() if name != "embedding")
    flops = 2 * sum(map(checkpoint.spec.layer_work, layers))  # for a token; attention is left out
    bandwidth, rate = copy_bandwidth(work.device, work.side), product_rate(work.device, work.side)
    print(
        f"Copy bandwidth {bandwidth / 1e9:,.0f} GB/s; bfloat16 products {rate / 1e12:,.0f} TFLOP/s"
    )
    with Peer(work.model, work.device) as peer:
        sizes = ((1, 8), (1, work.prompt), (work.streams, work.context))
        runs = [[peer.time(*size, work.new_tokens) for _ in range(work.repeats)] for size in sizes]
    theirs = [max(run[column] for run in some) for some, column in zip(runs, (1, 0, 1))]

    print("\n| what | tokens/s | transformers | figure | target |\n|---|---|---|---|---|")
    with work.start("bfloat16") as llm:
        one, prefill, many = fast = work.rates(llm)
    names = ("one stream", f"prefill of {work.prompt}", f"{work.streams} streams at {work.context}")
    _row(names[0], one, theirs[0], one * read_bytes / bandwidth, 0.75, "x copy bandwidth")
    _row(names[0], one, theirs[0], one / theirs[0], 2, "x transformers")
    _row(names[1], prefill, theirs[1], prefill * flops / rate, 0.7, "x cuBLAS")
    _row(names[2], many, theirs[2], many, 8000, " tokens/s")
    for name, weights, target, settings in (
        ("Q8_0", "q8_0", 1.5, {}),
        ("Q4_K", "q4_k", 2, {}),
        (f"2 stages, {runtime}", "bfloat16", 0.9, {"stages": 2, "runtime": runtime}),
    ):
        with work.start(weights, **settings) as llm:
            speed = work.decode(llm)
        _row(f"one stream, {name}", speed, theirs[0], speed / one, target, "x the first row")

    with work.start("bfloat16", exact=True) as llm:
        for name, speed, usual, other in zip(names, work.rates(llm), fast, theirs):
            _row(f"{name}, exact", speed, other, speed / usual, 0.75, "x not exact")
        alone = work.bits(llm, 0)
    with work.start("bfloat16", exact=True, stages=2, chunk=work.context // 3) as llm:
        is_equal = work.bits(llm, min(20, work.streams - 1)) == alone
    print(f"\nexact=True is equal to the bit across splits, chunks and batches: {is_equal}")
    if not is_equal:
        raise typer.Exit(1)


def _row(what: str, ours: float, theirs: float, figure: float, target: float, unit: str) -> None:
    goal = f"{target:,}: {'met' if figure >= target else 'MISSED'}"
    print(f"| {what} | {ours:,.1f} | {theirs:,.1f} | {figure:,.2f}{unit} | {goal} |", flush=True)


def main(model: str = _SHAPE, runtime: str = "inline", dry_run: bool = False) -> None:
    """--runtime is that of the two stages. --dry-run takes a tiny shape, and needs no GPU."""
    if not dry_run:
        if not torch.cuda.is_available():
            raise SystemExit("This benchmark needs an NVIDIA GPU; try --dry-run.")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {model}")
        measure(Workload(model), runtime)
        return
    os.environ["TRITON_INTERPRET"] = "1"
    print("A dry run in Triton's interpreter. Its figures mean nothing.")
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads(Path(model, "config.json").read_text()) | _TINY
        Path(folder, "config.json").write_text(json.dumps(config))
        sizes = {"prompt": 12, "streams": 2, "context": 6, "new_tokens": 1, "side": 64}
        measure(Workload(folder, "cpu", repeats=1, **sizes), runtime)


if __name__ == "__main__":
    typer.run(main)
