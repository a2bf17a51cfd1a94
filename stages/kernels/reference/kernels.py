"""The operations in plain torch. All arithmetic is float32."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor as Array

from stages.kernels.interface import HEAD_ROWS, MatrixSource
from stages.kernels.reference.arithmetic import ACTIVATIONS, gated, rms_norm, route, soft_cap
from stages.kernels.reference.batch import TorchBatch, TorchRuns
from stages.kernels.reference.matrix import RawMatrix
from stages.kernels.reference.pages import PlainPages
from stages.kernels.reference.sampler import sample_row
from stages.kernels.timer import StreamTimer, Timer
from stages.model.mlp import Mlp
from stages.model.part import Activation, Shape
from stages.model.rope import Rope
from stages.step import Pick, Sample
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import WeightType


class ReferenceKernels:
    name = "reference"
    is_exact = is_synchronous = False
    head_rows = HEAD_ROWS["cpu"]

    def __init__(self, device: str, threads: int, has_host_experts: bool = False) -> None:
        self.device = torch.device(device)
        self._threads = threads
        self.expert_storage: ReferenceKernels = (
            ReferenceKernels("cpu", threads) if has_host_experts else self
        )

    def begin_unit(self, name: str) -> None:
        """Its matrices end with its process."""

    def matrix(self, parts: Sequence[Tensor], bias: np.ndarray | None) -> RawMatrix:
        return RawMatrix(parts, bias, self.device)

    def grouped_matrix(self, groups: Sequence[Tensor]) -> list[RawMatrix]:
        return [self.matrix([group], None) for group in groups]

    def matrices(self, sources: Sequence[MatrixSource]) -> Iterator[RawMatrix]:
        return (self.matrix(*source) for source in sources)

    def vector(self, values: np.ndarray) -> Array:
        return torch.tensor(values, device=self.device)

    def buffer(self, max_rows: int, width: int) -> Array:
        return torch.empty(max_rows, width, dtype=torch.float32, device=self.device)

    def pages(self, shape: Shape, dtype: WeightType, count: int) -> PlainPages:
        return PlainPages(shape, dtype, count, partial(torch.zeros, device=self.device))

    def batch(self, max_rows: int) -> TorchBatch:
        return TorchBatch(self.device)

    def runs(self, batch: TorchBatch) -> TorchRuns:
        return TorchRuns()

    def write(self, buffer: Array, rows: np.ndarray) -> None:
        buffer[: len(rows)] = torch.tensor(rows)

    def read(self, buffer: Array, num_rows: int) -> np.ndarray:
        return buffer[:num_rows].to("cpu", copy=True).numpy()

    def sampler(self, logits: Array) -> Callable[[Sequence[Pick]], list[Sample]]:
        return lambda picks: [sample_row(row, pick) for row, pick in zip(logits, picks)]

    def warm_up_rows(self, max_rows: int) -> Sequence[int]:
        return ()

    def timer(self) -> Timer:
        if self.device.type != "cuda":
            return Timer()
        return StreamTimer(torch.cuda.default_stream(self.device), torch.cuda.Event)

    def pause_for(self, check: Callable[[], None] | None) -> None:
        """It never pauses."""

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        def replay() -> None:
            torch.set_num_threads(self._threads)  # it holds only for the thread that sets it
            operations()

        return replay

    def embed(self, batch: TorchBatch, table: RawMatrix, scale: float, out: Array) -> None:
        out[: batch.num_rows] = table.lookup(batch.indices) * scale

    def gather(self, batch: TorchBatch, x: Array, out: Array) -> None:
        out[: batch.num_rows] = x[batch.indices]

    def norm(
        self,
        batch: TorchBatch,
        x: Array,
        weight: Array,
        eps: float,
        out: Array,
        add: bool = False,
        size: int | None = None,
        columns: range | None = None,
    ) -> None:
        own = (slice(batch.num_rows), slice(columns.start, columns.stop) if columns else ...)
        weight = weight.view(-1, size or len(weight))
        y = rms_norm(x[own].unflatten(1, (-1, *weight.shape)), weight, eps).flatten(1)
        out[own] = out[own] + y if add else y

    def linear(
        self,
        batch: TorchBatch,
        x: Array,
        matrix: RawMatrix,
        out: Array,
        add: bool = False,
        scale: float = 1.0,
    ) -> None:
        y = matrix.apply(x[: batch.num_rows]) * scale
        out[: batch.num_rows] = out[: batch.num_rows] + y if add else y

    def grouped_linear(
        self, batch: TorchBatch, x: Array, matrix: list[RawMatrix], out: Array
    ) -> None:
        parts = x[: batch.num_rows].chunk(len(matrix), dim=1)
        products = [own.apply(part[:, : own.width]) for own, part in zip(matrix, parts)]
        out[: batch.num_rows] = torch.cat(products, dim=1)

    def angles(self, batch: TorchBatch, rope: Rope, out: Array) -> None:
        variants = torch.tensor(rope.variants, dtype=torch.float32, device=self.device)
        frequencies = variants[batch.rope_variants.clamp(max=len(variants) - 1)]
        angles = (batch.positions[:, None] - rope.lag) * frequencies
        out[: batch.num_rows] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale

    def gate(self, batch: TorchBatch, gate_up: Array, mlp: Mlp, out: Array) -> None:
        out[: batch.num_rows] = gated(gate_up[: batch.num_rows], mlp)

    def modulate(
        self,
        batch: TorchBatch,
        gate: Array,
        activation: Activation,
        x: Array,
        out: Array,
        start: int = 0,
    ) -> None:
        columns = x[: batch.num_rows, start : start + out.shape[1]]
        out[: batch.num_rows] = columns * ACTIVATIONS[activation](gate[: batch.num_rows])

    def experts(
        self,
        batch: TorchBatch,
        x: Array,
        logits: Array,
        mlp: Mlp,
        gate_up: Sequence[RawMatrix],
        down: Sequence[RawMatrix],
        scale: float,
        out: Array,
        add: bool = True,
        expert_scales: Array | None = None,
        choice_bias: Array | None = None,
        chosen: Array | None = None,
    ) -> None:
        assert mlp.experts is not None
        x, logits = (a[: batch.num_rows].to(self.expert_storage.device) for a in (x, logits))
        given = None if chosen is None else chosen[: batch.num_rows].to(x.device).long()
        shares, chosen = route(logits, mlp.experts, choice_bias, given)
        if expert_scales is not None:
            shares = shares * expert_scales[chosen]
        if not add:
            out[: batch.num_rows] = 0
        for expert in chosen.unique().tolist():
            rows, choice = (chosen == expert).nonzero(as_tuple=True)
            y = down[expert].apply(gated(gate_up[expert].apply(x[rows]), mlp))
            y = y * shares[rows, choice, None] * scale
            out.index_add_(0, rows.to(self.device), y.to(self.device))  # a table may repeat one

    def finish_experts(self, batch: TorchBatch) -> None:
        """They have run in their turn."""

    def scale(self, batch: TorchBatch, x: Array, factor: float) -> None:
        x[: batch.num_rows] *= factor

    def cap(self, batch: TorchBatch, x: Array, cap: float) -> None:
        x[: batch.num_rows] = soft_cap(x[: batch.num_rows], cap)
