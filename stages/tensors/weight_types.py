"""How weights are encoded: GGUF's types, and those that quantised safetensors are read into."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Scale(NamedTuple):
    """Where a block keeps what multiplies all of its weights."""

    # E8M0 is a power of two. NVFP4 has four E4M3 bytes, one for each quarter of the block.
    # IQ1_M has a float16 in the top nibbles of four 16-bit words, the lowest first.
    format: Literal["F16", "BF16", "F32", "E8M0", "E4M3", "nibbles"] = "F16"
    at: int = 0
    # Some types have a float16 min next. With this ratio to the scale, it centres the codes.
    centring_min: float | None = None


@dataclass(frozen=True)
class WeightType:
    name: str
    block_size: int  # weights in a block
    block_bytes: int
    scale: Scale = field(default=Scale(), repr=False, compare=False)  # unless it is a float type

    @property
    def is_float(self) -> bool:
        return self.block_size == 1

    def row_bytes(self, width: int) -> int:
        return width // self.block_size * self.block_bytes


F32 = WeightType("F32", 1, 4)
F16 = WeightType("F16", 1, 2)
BF16 = WeightType("BF16", 1, 2)
Q8_0 = WeightType("Q8_0", 32, 34)
Q4_0 = WeightType("Q4_0", 32, 18)
MXFP4 = WeightType("MXFP4", 32, 17, Scale("E8M0"))
NVFP4 = WeightType("NVFP4", 64, 36, Scale("E4M3"))
Q1_0 = WeightType("Q1_0", 128, 18)
Q2_0 = WeightType("Q2_0", 64, 18)

# By their numbers in a GGUF file, whose names and blocks they keep.
GGUF_TYPES = {
    0: F32,
    1: F16,
    2: Q4_0,
    3: WeightType("Q4_1", 32, 20, Scale(centring_min=-7.5)),
    6: WeightType("Q5_0", 32, 22),
    7: WeightType("Q5_1", 32, 24, Scale(centring_min=-15.5)),
    8: Q8_0,
    10: WeightType("Q2_K", 256, 84, Scale(at=80, centring_min=1.5)),
    11: WeightType("Q3_K", 256, 110, Scale(at=108)),
    12: WeightType("Q4_K", 256, 144, Scale(centring_min=7.5)),
    13: WeightType("Q5_K", 256, 176, Scale(centring_min=15.5)),
    14: WeightType("Q6_K", 256, 210, Scale(at=208)),
    16: WeightType("IQ2_XXS", 256, 66),
    17: WeightType("IQ2_XS", 256, 74),
    18: WeightType("IQ3_XXS", 256, 98),
    19: WeightType("IQ1_S", 256, 50),
    20: WeightType("IQ4_NL", 32, 18),
    21: WeightType("IQ3_S", 256, 110),
    22: WeightType("IQ2_S", 256, 82),
    23: WeightType("IQ4_XS", 256, 136),
    29: WeightType("IQ1_M", 256, 56, Scale("nibbles", 48)),
    30: BF16,
    34: WeightType("TQ1_0", 256, 54, Scale(at=52)),
    35: WeightType("TQ2_0", 256, 66, Scale(at=64)),
    39: MXFP4,
    40: NVFP4,
    41: Q1_0,
    42: Q2_0,
}

# What quantised safetensors are read into, the largest block first. docs/weights.md has the blocks.
_WIDE = Scale("F32")
INT4_TYPES = tuple(WeightType(f"INT4_{n}", n, n // 2 + 5, _WIDE) for n in (128, 64, 32))
INT4_BF16 = WeightType("INT4_BF16", 32, 18, Scale("BF16"))
INT8_TYPES = tuple(WeightType(f"INT8_{n}", n, n + 5, _WIDE) for n in (128, 64, 32))
NVFP4_TYPES = tuple(WeightType(f"NVFP4_{n}", n, NVFP4.row_bytes(n) + 4, _WIDE) for n in (256, 64))
FP8_E4M3_TYPES = tuple(WeightType(f"FP8_{n}", n, n + 4, _WIDE) for n in (128, 32))
FP8_E5M2 = WeightType("FP8_E5M2", 32, 36, _WIDE)

# Every set of kernels computes with all of these.
NATIVE_TYPES = {
    weight_type.name: weight_type
    for weight_type in (
        *GGUF_TYPES.values(),
        *(*INT4_TYPES, INT4_BF16, *INT8_TYPES, *NVFP4_TYPES, *FP8_E4M3_TYPES, FP8_E5M2),
    )
}
# The same types, as the settings dtype, quantize and random_weights spell them.
BY_SETTING = {"float32": F32, "float16": F16, "bfloat16": BF16}
BY_SETTING |= {name.lower(): t for name, t in NATIVE_TYPES.items() if not t.is_float}
