"""What the GPU benchmark compares with: the card's own limits, and transformers."""

import time
from collections.abc import Callable
from typing import Any

import torch


def copy_bandwidth(device: str, side: int) -> float:
    """Bytes read and written in a second."""
    source, target = torch.zeros(2, 4, side, side, device=device)
    return 2 * source.nbytes / _best_s(lambda: target.copy_(source), device)


def product_rate(device: str, side: int) -> float:
    """Floating-point operations in a second. Zeros would draw less power, and run faster."""
    a, b, out = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
    return 2 * side**3 / _best_s(lambda: torch.mm(a, b.T, out=out), device)


class Peer:
    """transformers in bfloat16, with its default attention and cache, and not compiled."""

    def __init__(self, folder: str, device: str) -> None:
        import transformers  # it may import Triton, which must first know whether to interpret

        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self._model: Any = model.eval()
        self._device = device

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *error: object) -> None:
        del self._model

    @torch.inference_mode()
    def time(self, num_streams: int, length: int, new_tokens: int) -> tuple[float, float]:
        """Prefill and decode, in tokens per second."""
        size, cache = self._model.config.vocab_size, None
        prompts = torch.randint(size, (num_streams, length), device=self._device)
        began_s = _now_s(self._device)
        for ids in prompts.split(max(1, 16384 // num_streams), dim=1):  # to bound its memory
            ids, cache = self._step(ids, cache)
        prefilled_s = _now_s(self._device)
        for _ in range(new_tokens):
            ids, cache = self._step(ids, cache)
        decode_s = _now_s(self._device) - prefilled_s
        return prompts.numel() / (prefilled_s - began_s), num_streams * new_tokens / decode_s

    def _step(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        out = self._model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return out.logits.argmax(-1), out.past_key_values


def _best_s(work: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(5):
        began_s = _now_s(device)
        for _ in range(10):
            work()
        times.append((_now_s(device) - began_s) / 10)
    return min(times)


def _now_s(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.monotonic()
