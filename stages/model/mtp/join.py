"""The first part of a multi-token head, which joins a token to the hidden row before it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from stages.model.part import Cost, LayerWeights, Part, Shape
from stages.state import StateSpec
from stages.step import Addressing
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import F32

if TYPE_CHECKING:
    from stages.kernels.interface import Buffer
    from stages.model.spec import ModelSpec
    from stages.model.streams.interface import Operations
    from stages.model.weights import Reader
    from stages.model.workspace import Workspace

HIDDEN = "hidden"  # the state that `HiddenRows` keeps


@dataclass(frozen=True)
class Join(Part):
    """One matrix takes the normed embedding and the normed hidden row, side by side."""

    width: int  # of a hidden row

    @property
    def states(self) -> tuple[StateSpec, ...]:
        return (StateSpec(HIDDEN, Addressing.BLOCKS, (self.width + 1,), dtype=F32),)

    def shapes(self, model: "ModelSpec") -> dict[str, Shape]:
        size = model.hidden_size
        return {"embedding_norm": (size,), "hidden_norm": (size,), "join": (size, 2 * size)}

    def cost(self, model: "ModelSpec") -> Cost:
        size = model.hidden_size
        buffers = {("join", size): 3 * (size + self.width)}
        return Cost(size * (size + self.width), 0, buffers, (size + self.width,))

    def load(self, reader: "Reader") -> LayerWeights:
        norms = [reader.floats(name) for name in ("embedding_norm", "hidden_norm")]
        return {"pair_norm": reader.kernels.vector(np.concatenate(norms))}

    def embedded(self, work: "Workspace") -> "Buffer":
        """Where the tokens' embeddings must be before `write`."""
        return work.buffer("embedded", work.model.hidden_size)

    def write(self, work: "Workspace", hidden: np.ndarray) -> None:
        """No operation puts two buffers side by side, and a quantised matrix cannot be cut."""
        embedded = np.asarray(work.kernels.read(self.embedded(work), len(hidden)))
        pairs = np.concatenate([embedded, hidden], axis=1)
        work.kernels.write(work.buffer("pairs", 2 * self.width), pairs)

    def record(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        k, batch, eps = work.kernels, work.batch, work.model.norm_eps
        pairs, normed = (work.buffer(name, 2 * self.width) for name in ("pairs", "normed pairs"))
        k.norm(batch, pairs, weights["pair_norm"], eps, out=normed, size=self.width)
        k.linear(batch, normed, weights["join"], out=work.x)


@dataclass(frozen=True)
class StreamsJoin(Join):
    """A hidden row is all the residual streams. Each meets one matrix, and gets the token added."""

    norm_width: int  # the streams share their norm's weights, or have their own

    package = "stages.model.streams"

    def shapes(self, model: "ModelSpec") -> dict[str, Shape]:
        size = model.hidden_size
        norms: dict[str, Shape] = {"embedding_norm": (size,), "hidden_norm": (self.norm_width,)}
        return norms | dict.fromkeys(("join_token", "join_hidden"), (size, size))

    def added_bytes(self, tensor: Callable[[str], Tensor]) -> int:
        matrix = tensor("join_hidden")
        return (self.width // matrix.shape[1] - 1) * matrix.num_bytes

    def load(self, reader: "Reader") -> LayerWeights:
        matrix = reader.tensor("join_hidden")
        for_each = reader.kernels.grouped_matrix([matrix] * (self.width // matrix.shape[1]))
        reader.count("join_hidden")
        return {"join_hidden": for_each}

    def write(self, work: "Workspace", hidden: np.ndarray) -> None:
        work.kernels.write(work.buffer("earlier streams", self.width), hidden)
        zeros = np.zeros((len(hidden), self.width // work.model.hidden_size), np.float32)
        work.kernels.write(work.buffer("zeros", zeros.shape[1]), zeros)

    def record(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        k, batch, size = work.kernels, work.batch, work.model.hidden_size
        earlier, normed = (work.buffer(f"{n} streams", self.width) for n in ("earlier", "normed"))
        k.norm(batch, earlier, weights["hidden_norm"], work.model.norm_eps, normed, size=size)
        k.grouped_linear(batch, normed, weights["join_hidden"], out=work.stream)
        work.norm(self.embedded(work), weights["embedding_norm"], out=work.normed)
        k.linear(batch, work.normed, weights["join_token"], out=work.y)
        operations: Operations = self.operations(k)
        zeros = work.buffer("zeros", self.width // size)  # as logits, they give a share of 1
        operations.inject(batch, work.y, zeros, work.stream)
