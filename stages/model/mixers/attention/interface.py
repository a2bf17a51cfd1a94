"""The operations that attention adds to the kernels' own."""

from typing import TYPE_CHECKING, Any, Protocol

from stages.kernels.interface import BatchHandle, Buffer, Pages, Vector
from stages.tensors.weight_types import WeightType

if TYPE_CHECKING:
    from stages.model.mixers.attention.mixer import Attention


class Operations(Protocol):
    """`kv` is what `allocate` gave. The others are valid only while the kernels record."""

    def allocate(self, attention: "Attention", dtype: WeightType, num_blocks: int) -> Pages: ...

    def norm_heads(
        self,
        batch: BatchHandle,
        qkv: Buffer,
        attention: "Attention",
        q_weight: Vector,
        k_weight: Vector | None,
        eps: float,
        v_weight: Vector | None = None,
    ) -> None:
        """The RMS norm of each query and key, and with a weight of each value, in place."""

    def rotate_and_store(
        self, batch: BatchHandle, qkv: Buffer, angles: Buffer, attention: "Attention", kv: Any
    ) -> None:
        """Turn the queries in place, and write any turned keys and values to the cache."""

    def attend(
        self,
        batch: BatchHandle,
        qkv: Buffer,
        attention: "Attention",
        kv: Any,
        out: Buffer,
        sinks: Vector | None = None,
    ) -> None:
        """Causal attention. Every key and value, the newest included, comes from the cache."""
