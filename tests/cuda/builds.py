"""Builds kernels for cards that are not here, and prints a line of JSON for each build.

Real Decoders run Steps on torch's meta device, so every constant is the launch code's own.
Triton is told which card it has, and compiles each launch instead of making it.

    python -m tests.cuda.builds --few    each kernel once, and the tiled ones for each card
    python -m tests.cuda.builds          each variant of each kernel, and each weight type
    python -m tests.cuda.builds --all    every launch for every card, which takes far longer
"""

import itertools
import json
import re
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.random_weights import RandomTensor, random_checkpoint
from stages.kernels.cuda.device import Device
from stages.kernels.cuda.kernels import CudaKernels
from stages.kernels.cuda.matmul.layout import described
from stages.kernels.interface import EVERY_KIND_OF_PICK
from stages.model.decoder import Decoder
from stages.model.weights import load_weights
from stages.step import Capacity, Span
from stages.tensors.weight_types import INT4_TYPES, NATIVE_TYPES, Q8_0
from tests.cuda.shapes import other_shapes, usual_shapes
from tests.cuda.support import BY_ROW, PAIR_OF_CARDS, SHARED_BYTES, TILED, USUAL_CARDS

SIZES = (1, 64, 128, 512, 4096)  # rows that reach every tile


class Unread(RandomTensor):
    @property
    def is_reordered(self):
        return self.type in INT4_TYPES


def launches(card, spec, type_name, sizes=SIZES, modes=(True, False), kv_type=None):
    """What Steps of these sizes launch, exact or not, as (kernel, arguments, keywords)."""
    tensors = random_checkpoint(spec, NATIVE_TYPES[type_name], is_tied=False).tensors
    unread = {name: Unread(name, 0, t.shape, t.type) for name, t in tensors.items()}
    checkpoint = Checkpoint(spec, unread, kv_type)
    device, found = Device("meta", SHARED_BYTES[card], card), []
    with patch("stages.kernels.cuda.matmul.matrix._large_slabs", lambda parts: ()):
        weights = load_weights(checkpoint, range(1), CudaKernels(device, False), lambda _: None)
    triton.JITFunction.run = lambda kernel, *args, **more: found.append((kernel, args, more))
    max_rows = max(*sizes, 512)  # with room for a decode's keys to be shared out
    for is_exact in modes:
        kernels = CudaKernels(device, is_exact)
        decoder = Decoder(spec, weights, kernels, checkpoint.kv_type, Capacity(1), max_rows)
        for num_rows in sizes:
            decoder.forward([Span.into(0, num_rows)], None)
        decoder._logits._batch.select([0])
        decoder._logits._run()
        decoder._logits._sample.launch(EVERY_KIND_OF_PICK)
    return found


def variant_of(launch):
    """Launches of one variant have the same tiles, which are what takes shared memory."""
    kernel, args, more = launch
    names = ("TOKENS", "OUTPUTS", "QUERIES", "KEYS", "COLUMNS", "num_warps", "num_stages")
    operands = [array.dtype for array in args[:2]] if kernel.__name__ in TILED + BY_ROW else []
    return kernel, *map(more.get, names), *operands


def form_of(launch):
    """Launches of one form also take the same branches."""
    _, args, more = launch
    switches = [each if each is None or type(each) in (bool, str) else 0 for each in args]
    return *variant_of(launch), *switches, more.get("ACTIVATION"), more.get("IS_SERIAL")


def instructions_of(card, launch):
    """What its products are made of. Float32 never meets a tensor core."""
    if launch[1][1].dtype == torch.float32:  # the weights, or the KV
        return "fma"
    return card if card in (90, 100) else "mma.sync"


def each_kind():
    usual, others = usual_shapes(), other_shapes()
    yield from each_tile(usual)
    yield from each_type(usual)
    yield from each_coded(usual["llama"], others["deepseek-v4-sparse"])
    found = {
        card: [
            each for spec in others.values() for each in launches(card, spec, "BF16", [1], [False])
        ]
        for card in PAIR_OF_CARDS
    }
    yield from each_by_row(found, others)
    first = PAIR_OF_CARDS[0]
    yield from each_other_product(first, found[first])
    rest = [each for spec in usual.values() for each in launches(first, spec, "BF16", [1, 64])]
    yield from each_untiled(rest + found[first] + launches(first, usual["qwen"], "INT4_128", [1]))


def each_kernel():
    last = {(x[0], x[0].__name__ in TILED and card): (card, x) for card, x in each_kind()}
    return last.values()


def each_tile(specs):
    """Cards with the same instructions share out the variants, and each gets all three kernels.

    A variant goes to one of those with the least shared memory. INT8_32 has the largest tiles of
    the quantised types, and the others have their smallest built.
    """
    variants = {}
    for card in USUAL_CARDS:
        for name, spec in specs.items():
            types = ("BF16", "F32", "INT8_32") if name in ("llama", "qwen") else ("BF16", "F32")
            for launch in (each for kind in types for each in launches(card, spec, kind)):
                if launch[0].__name__ in TILED:
                    key = instructions_of(card, launch), variant_of(launch)
                    variants.setdefault(key, {}).setdefault(card, launch)
    built = Counter()
    for (_, (kernel, *_)), by_card in variants.items():
        card = min(by_card, key=lambda card: (SHARED_BYTES[card], built[card, kernel]))
        built[card, kernel] += 1
        yield card, by_card[card]
    for (_, (kernel, *_)), by_card in variants.items():
        for card in [card for card in by_card if not built[card, kernel]]:
            built[card, kernel] += 1
            yield card, by_card[card]


def each_by_row(found, specs):
    """Each form of a decode, for a card with each of their tiles, and one of an exact prompt."""
    for card, own in found.items():
        forms = {form_of(launch): launch for launch in own if launch[0].__name__ in BY_ROW}
        yield from ((card, launch) for launch in forms.values())
    exact = launches(100, specs["deepseek-v4-sparse"], "BF16", [512], [True])
    yield from ((100, launch) for launch in exact if launch[0].__name__ in BY_ROW)


def each_coded(*specs):
    """What reads or writes KV in Q8_0. It has the tiles of float16, in less shared memory."""
    for card, spec in zip(PAIR_OF_CARDS, specs):
        found = launches(card, spec, "BF16", [1], [False], Q8_0)
        coded = [x for x in found if torch.uint8 in (getattr(a, "dtype", None) for a in x[1])]
        yield from ((card, launch) for launch in {x[0]: x for x in coded}.values())


def each_other_product(card, found):
    """Values narrower than keys, and each way for a product to be sliced or to end."""
    yield card, next(launch for launch in found if launch[0].__name__ == "_attend_parts")
    products = [launch for launch in found if launch[0].__name__ == "_multiply"]
    endings = {(x[2]["SLICES"] > 1, x[2]["ACTIVATION"], not x[2]["LIMIT"]): x for x in products}
    yield from ((card, launch) for launch in endings.values())


def each_untiled(found):
    """Cards take their forms in turn. Each kernel gets one that chains and one that does not."""
    forms = {form_of(x): x for x in found if x[0].__name__ not in TILED + BY_ROW}
    by_chaining = itertools.groupby(USUAL_CARDS, lambda card: card >= 90)
    kinds = [itertools.cycle([*cards]) for _, cards in by_chaining]
    for kernel in dict.fromkeys(form[0] for form in forms):
        own = [launch for launch in forms.values() if launch[0] is kernel]
        for cards, launch in zip(itertools.cycle(kinds), own if len(own) > 1 else own * 2):
            yield next(cards), launch


def each_type(specs):
    for card, type_name in zip(itertools.cycle(SHARED_BYTES), NATIVE_TYPES):
        found = launches(card, specs["llama"], type_name, [1], [False])
        product = next(launch for launch in found if launch[0].__name__ == "_multiply")
        yield card, product
        if type_name == "BF16":
            yield card, one_step_with_bias(*product)


def one_step_with_bias(kernel, args, more):
    x, data, _, out, _, _, *rest = args
    width = more["COLUMNS"]
    layout = replace(more["DESCRIBED"].layout, width=width)
    widths = {"DESCRIBED": described(layout), "PART_WIDTH": width}
    return kernel, (x, data, out, out, None, None, *rest), more | widths


def every_launch():
    specs = (*usual_shapes().values(), *other_shapes().values())
    for card, spec, type_name in itertools.product(SHARED_BYTES, specs, NATIVE_TYPES):
        yield from ((card, launch) for launch in launches(card, spec, type_name))
    for card, spec in itertools.product(SHARED_BYTES, specs):
        yield from ((card, launch) for launch in launches(card, spec, "BF16", kv_type=Q8_0))


def driver_of(card):
    return SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", card, 32),
    )


def pretend(card):
    triton.runtime.driver.set_active(driver_of(card))


def waits_to_write(ptx):
    """Whether every path from the kernel's entry meets the wait before it meets a store."""
    lines = [line.partition("//")[0].strip() for line in ptx.splitlines()]
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    todo, seen = [0], {len(lines)}
    while todo:
        if (at := todo.pop()) in seen:
            continue
        seen.add(at)
        if re.search(r"\b(st|atom)\.global", line := lines[at]):
            return False
        if jump := re.search(r"\bbra(?:\.uni)?\s+(\S+);", line):
            todo.append(labels[jump[1]])
        if not line.startswith(("griddepcontrol.wait", "bra", "ret;")):
            todo.append(at + 1)
    return True


def branches_after_dot(ttir):
    """Within the loop. On sm_100, a sum that such a branch resets comes out of the loop unreset."""
    return bool(re.search(r"tt\.dot(?:(?!scf\.yield).)*scf\.if", ttir, re.DOTALL))


def starts_from_bias(ttir):
    """Triton folds `dot + bias` where a loop has one step, which is so in some tiles only."""
    pattern = r"(%\w+) = tt\.broadcast (?:(?!scf\.).)*tt\.dot %\w+, %\w+, \1\b"
    return bool(re.search(pattern, ttir, re.DOTALL))


def main(choose):
    build = triton.JITFunction.run
    for card, (kernel, args, more) in choose():
        pretend(card)
        built = build(kernel, *args, **more | {"warmup": True})
        line = {
            "card": card,
            "kernel": kernel.__name__,
            "shared_bytes": built.metadata.shared,
            "has_tf32": "tf32" in built.asm["ptx"],
            "is_chained": ".sampling." not in kernel.__module__,
            "waits_to_write": waits_to_write(built.asm["ptx"]),
            "branches_after_dot": branches_after_dot(built.asm["ttir"]),
            "starts_from_bias": starts_from_bias(built.asm["ttir"]),
        }
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main({"": each_kind, "--few": each_kernel, "--all": every_launch}["".join(sys.argv[1:])])
