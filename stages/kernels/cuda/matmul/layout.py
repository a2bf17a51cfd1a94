"""How weights lie on the device. Plans read this too, so it loads neither torch nor Triton.

Floats stay as they are. Every quantised type becomes the same four planes of 32-bit words, one
after another:

    low     4 bits of each weight's code, or 2 in Q3_K
    high    the code's other bits: 0, 1, 2 or 4
    scales  one field for each group of 16 or 32 weights
    supers  in types with blocks of 256, the float16 factors of a block's scales

A plane is [tiles, rows, words], where a tile is 128 columns (256 in `supers`). So what one program
reads in one step is contiguous.
"""

from stages.tensors.weight_types import WeightType

TILE_WIDTH = 128
# High bits, and how codes become weights; unpacking.py gives each scaling its meaning.
_FORMATS = {
    "Q4_0": (0, "centred"),
    "Q5_0": (1, "centred"),
    "Q8_0": (4, "centred"),
    "Q4_1": (0, "min"),
    "Q5_1": (1, "min"),
    "Q4_K": (0, "nested min"),
    "Q5_K": (1, "nested min"),
    "Q6_K": (2, "nested centred"),
    "Q3_K": (1, "nested narrow"),
    "IQ4_NL": (0, "table"),
    "IQ4_XS": (0, "nested table"),
    "MXFP4": (0, "exponent"),
}
_SCALE_WORDS = {"min": 4, "nested table": 1, "exponent": 1}  # otherwise 2


class Layout:
    """Of a matrix of one type."""

    def __init__(self, weight_type: WeightType, num_rows: int, width: int) -> None:
        self.high_bits, self.scaling = _FORMATS.get(weight_type.name, (0, "float"))
        self.low_bits = 2 if self.scaling == "nested narrow" else 4
        self.scale_words = _SCALE_WORDS.get(self.scaling, 2)  # for a row of a tile
        self.num_tiles = -(-width // TILE_WIDTH)
        self.padded_rows = num_rows + -num_rows % 4  # keeps every tile aligned to 16 bytes
        count = self.num_tiles * self.padded_rows
        words = [count * n for n in (4 * self.low_bits, 4 * self.high_bits, self.scale_words)]
        self.plane_words = [*words, count // 2 if "nested" in self.scaling else 0]
        float_bytes = num_rows * weight_type.row_bytes(width)
        self.num_bytes = float_bytes if weight_type.is_float else 4 * sum(self.plane_words)
