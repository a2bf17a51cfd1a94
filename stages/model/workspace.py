"""What the parts of a stage's layers record their operations on."""

from stages.kernels.interface import Buffer, Kernels, Matrix, Vector
from stages.model.rope import Rope
from stages.model.shard import Shard
from stages.model.spec import ModelSpec


class Workspace:
    """Owns the buffers of a Step's rows. Its operations are valid only while kernels record."""

    def __init__(
        self, model: ModelSpec, layers: list[int], kernels: Kernels, shard: Shard, max_rows: int
    ) -> None:
        self.model, self.layers, self.kernels, self.shard = model, layers, kernels, shard
        self.batch, self._max_rows = shard.batch(), max_rows
        self._buffers: dict[tuple[object, int], Buffer] = {}
        self.stream = self.buffer("residual stream", model.stream_width)
        # A part reads `x` and adds to `y`. Only hyper-connections keep them apart from the stream.
        self.x = self.y = self.stream
        if model.streams:
            self.x, self.y = (self.buffer(end, model.hidden_size) for end in ("input", "output"))
        self.normed = self.buffer("normed", model.hidden_size)  # any part may overwrite it
        self._is_y_stale = False

    @staticmethod
    def own_floats(model: ModelSpec) -> int:
        """For each row, in the buffers that every stage has, whatever its parts."""
        return model.stream_width + (3 if model.streams else 1) * model.hidden_size

    @property
    def carried(self) -> Buffer:
        """What layer 0 made for the stage's own layers and the later ones, in their order."""
        return self.buffer("carried", self.model.carried_width(self.layers[0]))

    def buffer(self, purpose: object, width: int) -> Buffer:
        """Layers share a buffer where they need one of the same width."""
        if (purpose, width) not in self._buffers:
            self._buffers[purpose, width] = self.kernels.buffer(self._max_rows, width)
        return self._buffers[purpose, width]

    def angles(self, rope: Rope) -> Buffer:
        """`record_angles` fills this before the first layer, for each of a mixer's `ropes`."""
        return self.buffer(rope, rope.width)

    def record_angles(self) -> None:
        mixers = self.model.mixers
        for rope in dict.fromkeys(rope for layer in self.layers for rope in mixers[layer].ropes):
            self.kernels.angles(self.batch, rope, out=self.angles(rope))

    def norm(self, x: Buffer, weight: Vector, out: Buffer, add: bool = False) -> None:
        self.kernels.norm(self.batch, x, weight, self.model.norm_eps, out, add)

    def norm_input(self, weight: Vector | None) -> None:
        """Fill `normed`. With no weight, the hyper-connections have done that."""
        if weight is not None:
            self.norm(self.x, weight, out=self.normed)

    def clear_y(self) -> None:
        """Whatever is next added to `y` replaces it."""
        self._is_y_stale = True

    def adds_to_y(self) -> bool:
        """Ask once for each operation that writes `y`."""
        is_stale, self._is_y_stale = self._is_y_stale, False
        return not is_stale

    def product(self, purpose: str, x: Buffer, matrix: Matrix, width: int) -> Buffer:
        """x times the matrix, in the `buffer` of that purpose and width."""
        out = self.buffer(purpose, width)
        self.kernels.linear(self.batch, x, matrix, out=out)
        return out

    def add_product(self, x: Buffer, matrix: Matrix, post_norm: Vector | None) -> None:
        """A part's last product, added to the residual stream."""
        k, batch, add = self.kernels, self.batch, self.adds_to_y()
        if post_norm is None:
            k.linear(batch, x, matrix, out=self.y, add=add, scale=self.model.residual_scale)
        else:
            k.linear(batch, x, matrix, out=self.normed)
            self.norm(self.normed, post_norm, out=self.y, add=add)
