"""Trains a multi-token head briefly for a small Llama, and counts its right guesses in the engine.

The head learns from the model's own replies. A published head has seen vastly more
tokens, so these figures show that the machinery works, and not what a real head gives.
"""

import json
import math
import random
import shutil
import time
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers
import typer
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from benchmarks.prompts import PROMPTS
from benchmarks.tables import print_row
from coordinator.scheduler.request import Request
from stageline import Coordinator, Sampling
from stages.checkpoints.formats import open_model
from stages.kernels.cpu.kernels import CpuKernels
from stages.model.decoder import Decoder
from stages.model.weights import load_weights
from stages.step import BLOCK_SIZE, Capacity, Pick, Sample, Span
from stages.tensors.weight_types import Q8_0

_LENGTH, _STREAMS, _BATCH, _DEPTH = 128, 32, 3, 3
_ASKS = (
    *("Explain {} to a child.", "Write a short story about {}.", "List five facts about {}."),
    *("Why do people care about {}?", "Write an email about {}.", "What are the risks of {}?"),
    *("Write a Python function that deals with {}.", "How can I learn more about {}?"),
)
_TOPICS = (
    *("volcanoes", "bank loans", "old maps", "sleep", "chess", "trains", "bread", "elections"),
    *("sorting a list", "gardens", "the Moon", "passwords", "music", "vaccines", "dogs", "bridges"),
    *("time zones", "painting", "prime numbers", "moving house", "ancient Rome", "the weather"),
)


class Replies(NamedTuple):
    token_ids: torch.Tensor  # [replies, tokens], with their prompts
    hidden: torch.Tensor  # the model's last rows, before its final norm


def write_replies(folder: Path, cpu_s: float) -> Replies:
    """On the decoder itself, which gives the hidden rows for nothing."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    checkpoint, kernels = open_model(str(folder)).checkpoint.converted(Q8_0), CpuKernels(1)
    spec, num_blocks, rng = checkpoint.spec, _LENGTH // BLOCK_SIZE, random.Random(0)
    weights = load_weights(checkpoint, range(spec.num_layers), kernels, lambda _: None)
    capacity = Capacity(_STREAMS * num_blocks)
    decoder = Decoder(spec, weights, kernels, checkpoint.kv_type, capacity, _STREAMS)
    tables = np.arange(capacity.num_blocks).reshape(_STREAMS, -1).tolist()

    def prompt() -> list[int]:
        ask = rng.choice(_ASKS).format(rng.choice(_TOPICS))
        return tokenizer.encode(f"<|im_start|>user\n{ask}<|im_end|>\n<|im_start|>assistant\n")

    texts, hidden, stop_s = [], [], time.process_time() + cpu_s
    while time.process_time() < stop_s:
        some, rows = [prompt() for _ in tables], []
        for at in range(_LENGTH):
            decoder.forward([Span(t[at : at + 1], at, b) for t, b in zip(some, tables)], None)
            rows.append(np.asarray(decoder.read_hidden()))
            picks = [Pick(row, rng.random(), temperature=0.6) for row in range(_STREAMS)]
            for text, sample in zip(some, decoder.sample(picks)):
                text += [sample.token_id or 0] * (len(text) == at + 1)
        texts += [text[:_LENGTH] for text in some]
        hidden.append(np.stack(rows, axis=1))
    return Replies(torch.tensor(texts), torch.tensor(np.concatenate(hidden)))


class Head(torch.nn.Module):
    """As DeepSeek V3 has it, with a Llama's layer."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=1, vocab_size=3)
        size = config.hidden_size
        self.enorm, self.hnorm = (torch.nn.RMSNorm(size, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = torch.nn.Linear(2 * size, size, bias=False)
        self.inner = transformers.LlamaModel(config).float()

    def forward(self, embedded: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(earlier)], -1))
        return self.inner(inputs_embeds=joined, use_cache=False).last_hidden_state

    def tensors(self, layer: int) -> dict[str, torch.Tensor]:
        """By the names that a checkpoint has for them."""
        named = {}
        for name, tensor in self.state_dict().items():
            own = name.replace("inner.layers.0.", "").replace("inner.norm", "shared_head.norm")
            if "embed_tokens" not in own:
                named[f"model.layers.{layer}.{own}"] = tensor.bfloat16()
        return named


def train(head: Head, model: dict[str, torch.Tensor], replies: Replies, cpu_s: float) -> int:
    """Towards the model's own next row and its probabilities. Returns the tokens that it saw.

    Logits are only of the tokens in the replies, since the others would take most of the time.
    """
    table, norm = (model[f"model.{name}.weight"].float() for name in ("embed_tokens", "norm"))
    outputs = model.get("lm_head.weight", table)[replies.token_ids.unique()].float()
    rows = torch.rms_norm(replies.hidden, norm.shape, norm)
    earlier = torch.nn.functional.pad(rows[:, :-1], (0, 0, 1, 0))
    spread = rows.std((0, 1))
    with torch.no_grad():
        head.inner.norm.weight.copy_(norm)
        head.hnorm.weight.copy_(rows.square().mean().sqrt() / rows.square().mean((0, 1)).sqrt())
    optimiser = torch.optim.AdamW(
        head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    began_s, num_steps = time.process_time(), 0
    while (done := (time.process_time() - began_s) / cpu_s) < 1:
        optimiser.param_groups[0]["lr"] = 1.5e-3 * min(done / 0.03 + 0.01, 1, 2 * (1 - done))
        chosen = torch.randint(len(rows), [_BATCH])
        ours = head(table[replies.token_ids[chosen]], earlier[chosen]).flatten(0, 1)
        wanted = rows[chosen].flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(ours @ outputs.T, (wanted @ outputs.T).softmax(1))
        (loss + 3 * ((ours - wanted) / spread).abs().mean()).backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        num_steps += 1
    return num_steps * _BATCH * _LENGTH


def make_checkpoint(model: str, out: Path, cpu_s: float) -> None:
    patterns = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    folder = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)
    )
    torch.manual_seed(0)
    torch.set_num_threads(1)
    stop_s, tensors = time.process_time() + cpu_s, load_file(folder / "model.safetensors")
    replies, head = write_replies(folder, 0.4 * cpu_s), Head(folder)
    num_seen = train(head, tensors, replies, stop_s - time.process_time())
    print(f"It wrote {replies.token_ids.numel():,} tokens, and trained on {num_seen:,}.")
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors"))
    (out / "config.json").write_text(json.dumps(config, indent=2))
    tensors |= head.tensors(config["num_hidden_layers"])
    save_file(tensors, out / "model.safetensors", {"format": "pt"})


def count_guesses(llm: Coordinator, sampling: Sampling) -> tuple[Counter[int], Counter[int]]:
    """By depth: the guesses that came after only right ones, and those of them that were right."""
    chains: list[tuple[Request, int, Sample]] = []
    accept = Request.accept

    def watch(request: Request, sample: Sample) -> None:
        accept(request, sample)
        chains.append((request, len(request.token_ids), sample))

    always = property(lambda _: _DEPTH, lambda *_: None)  # whether or not the policy thinks so
    with patch.object(Request, "accept", watch), patch.object(Request, "num_guesses", always):
        for task in chain(*PROMPTS.values()):
            llm.chat([{"role": "user", "content": task}], sampling)
    made, right = Counter[int](), Counter[int]()
    for request, first, sample in chains:
        for depth, ((guess, _), truth) in enumerate(zip(sample.guesses, request.token_ids[first:])):
            made[depth] += 1
            if guess != truth:
                break
            right[depth] += 1
    return made, right


def main(out: Path, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", cpu_s: float = 280) -> None:
    """The checkpoint goes in the folder `out`. One that is there already is only measured."""
    if not out.exists():
        make_checkpoint(model, out, cpu_s)
    print_row("a briefly trained head", *(f"guess {d + 1}" for d in range(_DEPTH)), is_heading=True)
    with Coordinator(out, speculate="mtp", device="cpu", threads=1, quantize="q8_0") as llm:
        for temperature in (0, 0.7):
            sampling = Sampling(max_tokens=100, temperature=temperature, seed=1)
            made, right = count_guesses(llm, sampling)
            shares = [right[d] / (made[d] or math.nan) for d in range(_DEPTH)]
            cells = (f"{share:.0%} of {made[depth]}" for depth, share in enumerate(shares))
            print_row(f"temperature {temperature}", *cells)
        status = llm.status()
    print(f"\n{status.accepted_tokens} of {status.drafted_tokens} drafts were right.")


if __name__ == "__main__":
    typer.run(main)
