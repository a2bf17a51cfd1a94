"""MiMo's FP8 keys and values, which some layers quantise with each head's rows end to end.

A block of rows then reaches from a head's key into its value. Of a head's rows of scales, the
keys' tensor has those whose block begins in the key, and the values' tensor has the others.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stages.model.mixers.attention.mixer import Attention
from stages.model.spec import ModelSpec
from stages.tensors.fp8 import Fp8Tensor, fp8_type
from stages.tensors.scaled import E4M3
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import BF16, F32

_BLOCK = 128


@dataclass(frozen=True, kw_only=True)
class _HeadsTensor(Fp8Tensor):
    """`scales` are the keys'. Cells are counted through those, and on through the values'."""

    value_scales: Tensor
    own_rows: range  # within a head's joined rows

    def _cells(self, places: np.ndarray) -> np.ndarray:
        rows, columns = np.divmod(places, self.whole_shape[1])
        heads, rows = np.divmod(rows, len(self.own_rows))
        blocks = (rows + self.own_rows.start) // _BLOCK
        count = self.whole_shape[0] // len(self.own_rows)
        keys, values = (part.shape[0] // count for part in (self.scales, self.value_scales))
        in_values = self.scales.shape[0] + heads * values + blocks - keys
        grid_rows = np.where(blocks < keys, heads * keys + blocks, in_values)
        return np.asarray(grid_rows * self.scales.shape[1] + columns // _BLOCK)

    def _read_scales(self, cells: np.ndarray) -> np.ndarray:
        both = np.concatenate([self.scales.read_floats(), self.value_scales.read_floats()], None)
        return self._finite(self.scales, both)[cells]


def join_heads(
    spec: ModelSpec, tensors: Mapping[str, Tensor], layers: str = "model.layers"
) -> dict[str, Tensor]:
    """Only layers whose scales have that arrangement, and not the usual one, are changed."""
    joined = dict(tensors)
    for layer, mixer in enumerate(spec.mixers):
        if not isinstance(mixer, Attention) or mixer.head_size % _BLOCK == 0:
            continue
        names = [f"{layers}.{layer}.self_attn.{name}_proj.weight" for name in "kv"]
        parts = [tensors.get(name + end) for end in ("", "_scale_inv") for name in names]
        if not _is_by_head(mixer, spec.hidden_size, parts):
            continue
        key_scales, value_scales = (joined.pop(f"{name}_scale_inv") for name in names)
        size, held = mixer.head_size, fp8_type(E4M3, math.gcd(spec.hidden_size, _BLOCK))
        for name, rows in zip(names, (range(size), range(size, size + mixer.value_size))):
            codes = tensors[name]
            joined[name] = _HeadsTensor(
                **vars(replace(codes, converted_type=held)),
                name=name,
                scales=key_scales,
                value_scales=value_scales,
                own_rows=rows,
                whole_offset=codes.offset,
                whole_shape=codes.shape,
                cell=(_BLOCK, _BLOCK),
                divides=False,
            )
    return joined


def _is_by_head(mixer: Attention, hidden: int, parts: list[Tensor | None]) -> bool:
    """The parts are the keys, the values, and the scales of each."""
    sizes = (mixer.head_size, mixer.head_size + mixer.value_size, mixer.kv_width, hidden)
    keys, both, usual, columns = (-(-size // _BLOCK) for size in sizes)
    shapes = [(mixer.kv_width, hidden), (mixer.v_width, hidden)]
    shapes += [(mixer.num_kv_heads * count, columns) for count in (keys, both - keys)]
    types = [(E4M3,), (E4M3,), (F32, BF16), (F32, BF16)]
    return (
        mixer.own_value_size is not None
        and mixer.num_kv_heads * keys != usual
        and all(p and p.shape == s and p.type in t for p, s, t in zip(parts, shapes, types))
    )
