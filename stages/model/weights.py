"""One stage's weights, read from a checkpoint into the form that its kernels use."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stages.checkpoints.checkpoint import Checkpoint
from stages.kernels.interface import Kernels, Matrix, MatrixSource, Vector, WeightStorage
from stages.model.part import LayerWeights
from stages.model.spec import MTP, ModelSpec
from stages.tensors.table import Table
from stages.tensors.tensor import Tensor
from stages.tensors.views import join_columns


@dataclass(frozen=True)
class Weights:
    embedding: Matrix | None  # on the first stage
    layers: dict[int, LayerWeights]  # by their numbers in the whole model
    final_norm: Vector | None  # on the last stage, as the head is
    head: Matrix | None
    mtp: "Weights | None" = None  # a multi-token head's, which shares the two outer matrices

    @property
    def tables(self) -> list[Table]:
        return [w for own in self.layers.values() for w in own.values() if isinstance(w, Table)]

    def within(self, layers: range, spec: ModelSpec) -> "Weights":
        """The part that a stage with these layers can still use."""
        own = {i: weights for i, weights in self.layers.items() if i in layers}
        last = self if layers.stop == spec.num_layers else _NOTHING
        embedding = self.embedding or (self.mtp.embedding if self.mtp else None)
        first, mtp = embedding if layers.start == 0 else None, last.mtp if spec.mtp else None
        return Weights(first, own, last.final_norm, last.head, mtp)


_NOTHING = Weights(None, {}, None, None)


def load_weights(
    checkpoint: Checkpoint,
    layers: range,
    kernels: Kernels,
    on_progress: Callable[[int], None],
    kept: Weights = _NOTHING,
) -> Weights:
    """Read those of these layers' tensors that `kept` lacks. `on_progress` hears the bytes read."""
    tensors, spec = checkpoint.tensors_of(layers), checkpoint.spec
    reader = Reader(tensors, kernels, on_progress)

    def matrix(name: str) -> Matrix | None:
        if name not in tensors:
            return None
        kernels.expert_storage.begin_unit("embedding" if is_tied else name.removeprefix(MTP))
        return reader.matrix(name)

    is_tied = checkpoint.tensors["head"] == checkpoint.tensors["embedding"]
    is_shared = tensors.get("head") == tensors.get("embedding")
    embedding = kept.embedding or (kept.head if is_shared else None) or matrix("embedding")
    loaded = {i: kept.layers.get(i) or reader.layer(spec, i) for i in layers}
    head = embedding if is_shared else kept.head or matrix("head")
    final_norm = reader.vector("final_norm") if "final_norm" in tensors else None
    mtp = kept.mtp
    if spec.mtp and head and not mtp:
        table = embedding or matrix(f"{MTP}embedding") or head
        norm = reader.vector(f"{MTP}final_norm") if spec.mtp.has_input_norms else None
        mtp = Weights(table, {0: reader.layer(spec.mtp, 0, MTP)}, norm, head)
    return Weights(embedding, loaded, final_norm, head, mtp)


class Reader:
    """Reads tensors by name, and counts the bytes of each once, unless it stays on disk.

    While a layer loads, names are without its number.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], kernels: Kernels, on_progress: Callable[[int], None]
    ) -> None:
        self.kernels, self._tensors = kernels, tensors
        self._on_progress, self._loaded_bytes = on_progress, 0
        self._prefix = ""
        self._counted: set[str] = set()
        self._taken: set[str] = set()  # of the layer's tensors, those that a part has seen to

    def layer(self, spec: ModelSpec, layer: int, owner: str = "") -> LayerWeights:
        self._prefix, self._taken = f"{owner}{layer}.", set()
        self.kernels.expert_storage.begin_unit(f"{owner}{layer}")
        weights: dict[str, object] = {}
        for part in spec.parts(layer):
            weights |= part.load(self)
            for name, shape in part.shapes(spec).items():
                if name not in self._taken and name not in part.read_by_first_layer:
                    weights[name] = self.vector(name) if len(shape) == 1 else self.matrix(name)
        self._prefix = ""
        return weights

    @contextlib.contextmanager
    def whole_names(self) -> Iterator[None]:
        """Meanwhile names are those of the whole model, though a layer is loading."""
        prefix, self._prefix = self._prefix, ""
        yield
        self._prefix = prefix

    def tensor(self, name: str) -> Tensor:
        return self._tensors[self._prefix + name]

    def leave(self, *names: str) -> None:
        """These of the layer's tensors are read elsewhere."""
        self._taken.update(names)

    def count(self, *names: str) -> None:
        """These have been read."""
        self._taken.update(names)
        for name in {self._prefix + name for name in names} - self._counted:
            self._counted.add(name)
            self._loaded_bytes += self._tensors[name].num_bytes
        self._on_progress(self._loaded_bytes)

    def floats(self, name: str) -> np.ndarray:
        self.count(name)
        return self.tensor(name).read_floats()

    def vector(self, name: str) -> Vector:
        return self.kernels.vector(self.floats(name))

    def table(self, *names: str) -> Table:
        """Of one tensor, or of neighbouring columns of one."""
        self.leave(*names)
        return Table(join_columns([*map(self.tensor, names)]))

    def matrix(self, *names: str) -> Matrix:
        """These tensors stacked, with any biases."""
        return self.matrices([names], self.kernels)[0]

    def matrices(self, groups: Sequence[Sequence[str]], storage: WeightStorage) -> list[Matrix]:
        """A `matrix` for each group of names."""
        runs = [[(name, range(self.tensor(name).shape[0])) for name in names] for names in groups]
        loaded = []
        for names, matrix in zip(groups, storage.matrices([*map(self._source, runs)])):
            loaded.append(matrix)
            self._count_with_biases(names)
        return loaded

    def stack(self, runs: Sequence[tuple[str, range]]) -> Matrix:
        """One matrix out of runs of rows."""
        matrix = self.kernels.matrix(*self._source(runs))
        self._count_with_biases([name for name, _ in runs])
        return matrix

    def _bias(self, name: str) -> Tensor | None:
        return self._tensors.get(f"{self._prefix}{name}.bias")

    def _count_with_biases(self, names: Sequence[str]) -> None:
        self.count(*names, *(f"{name}.bias" for name in names if self._bias(name)))

    def _source(self, runs: Sequence[tuple[str, range]]) -> MatrixSource:
        """Each run comes with its share of its tensor's bias."""
        parts, biases = [], []
        for name, rows in runs:
            tensor, bias = self.tensor(name), self._bias(name)
            is_whole = len(rows) == tensor.shape[0]
            parts.append(tensor if is_whole else tensor.rows(rows.start, rows.stop))
            biases.append(bias.read_floats()[rows] if bias else np.zeros(len(rows), np.float32))
        has_bias = any(self._bias(name) for name, _ in runs)
        return parts, np.concatenate(biases) if has_bias else None
