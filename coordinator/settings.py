"""A pipeline's settings. A keyword and its command-line flag share a name."""

import os
from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, ValidationInfo, field_validator

from coordinator.setting_types import (
    ANY_CASE,
    Addresses,
    Counts,
    Devices,
    Drafts,
    Dtype,
    KernelsName,
    PathText,
    Ports,
    Size,
    Sizes,
    refuse_grouped_digits,
)
from coordinator.validated import Validated
from stages.errors import StagelineError
from stages.step import BLOCK_SIZE


class Settings(Validated):
    stages: int | None = Field(
        default=None, ge=1, description="Stages. Default: one per GPU, or else one per NUMA node."
    )
    layers: Counts | None = Field(
        default=None,
        description="Layers on each stage, such as 17,15. Default: balanced.",
    )
    runtime: Annotated[Literal["auto", "ray", "inline"], ANY_CASE] = Field(
        default="auto",
        description="auto, ray or inline. auto uses Ray if stages is above 1.",
    )
    address: str | None = Field(
        default=None, description="A running Ray to join, or auto. Default: start a local one."
    )
    device: Devices = Field(
        default="auto", description="auto, cpu, cuda or cuda:N, or one for each stage: cuda,cpu."
    )
    experts_device: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = Field(
        default="auto",
        description="cpu or cuda, for a GPU stage's routed experts. auto takes cpu if it must.",
    )
    nodes: Addresses = Field(
        default=(), description="Each stage's node, by address or host name. Default: planned."
    )
    memory: Sizes = Field(
        default=(), description="The most that each stage may use: 24GiB,12GiB or 8x80GiB."
    )
    goal: Annotated[Literal["throughput", "latency"], ANY_CASE] = Field(
        default="throughput",
        description="What the split is for: throughput, or one stream's latency.",
    )
    share_gpus: bool | None = Field(
        default=None, description="Let stages share a GPU. Default: yes locally, no on a cluster."
    )
    wait_s: float = Field(
        default=0, ge=0, description="Seconds to wait for the cluster, --nodes or an autoscaler."
    )
    link_security: Annotated[Literal["curve", "off"], ANY_CASE] = Field(
        default="curve",
        description="curve encrypts links between nodes. off is for trusted networks.",
    )
    link_ports: Ports | None = Field(
        default=None, description="TCP ports for links between nodes: 7000-7099. Default: any."
    )
    stage_timeout_s: float = Field(
        default=4,
        ge=0.5,
        le=1e6,
        description="Seconds of silence before a stage is taken for lost.",
    )
    step_timeout_s: float = Field(
        default=600, gt=0, description="Seconds that one stage may spend on one Step."
    )
    node_timeout_s: float = Field(
        default=20, ge=0, description="Seconds before layers leave a silent node, or return to one."
    )
    recovery_wait_s: float = Field(
        default=300, ge=0, description="Seconds to wait for a node, when the rest are too small."
    )
    max_recoveries: int = Field(
        default=5, ge=0, description="Failures in a row that are survived. 0 turns recovery off."
    )
    threads: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Threads per stage. Default: the cores, shared out.",
    )
    kernels: KernelsName = Field(default="auto", description="auto, cpu, cuda or reference.")
    exact: bool = Field(
        default=False, description="Fail unless the output is the same for every split."
    )
    quantize: Annotated[Literal["q8_0", "q4_0"], ANY_CASE] | None = Field(
        default=None, description="q8_0 or q4_0 quantises float weights as they load, q8_0 FP8 too."
    )
    dtype: Dtype = Field(
        default="auto",
        description="float32, float16 or bfloat16 for float weights. auto keeps the file's.",
    )
    kv_dtype: Annotated[Literal["auto", "float16", "float32", "q8_0"], ANY_CASE] = Field(
        default="auto",
        description="float16, float32 or q8_0 for KV. auto is float16, unless weights are float32.",
    )
    context: int | None = Field(
        default=None,
        ge=2,
        description="Most tokens in one sequence. Default: the model's, if it fits.",
    )
    kv_tokens: int | None = Field(
        default=None,
        ge=BLOCK_SIZE,
        le=1 << 60,
        description="Tokens of KV, shared by all requests and the prefix cache.",
    )
    chunk: int | None = Field(
        default=None, ge=1, le=1 << 16, description="Most prompt tokens in one Step."
    )
    max_running: int = Field(
        default=256, ge=1, le=4096, description="Most requests generating at once."
    )
    prefix_cache: bool = Field(default=True, description="Reuse the KV of prompts seen before.")
    kv_store: PathText | None = Field(
        default=None, description="A folder on each node, where KV outlasts eviction and restarts."
    )
    kv_store_size: Size = Field(
        default=ByteSize(32 << 30), description="The most that it holds on a node. Default: 32GiB."
    )
    kv_copies: int = Field(
        default=1, ge=1, le=2, description="2 keeps a copy of all KV on the next node."
    )
    speculate: Drafts | None = Field(
        default=None,
        description="off, ngram, mtp or a small model. Default: mtp if it has a head, or ngram.",
    )
    draft_device: Devices = Field(
        default="auto", description="The small model's, on this machine. Default: as planned."
    )
    draft_threads: int | None = Field(
        default=None, ge=1, le=1024, description="The small model's. Default: as planned."
    )
    prefill_stages: int | None = Field(
        default=None, ge=0, description="Stages of a second pipeline that only reads prompts."
    )
    prefill_device: Devices | None = Field(
        default=None, description="--device for the prefill side."
    )
    prefill_kernels: KernelsName | None = Field(
        default=None, description="--kernels for the prefill side."
    )
    prefill_dtype: Dtype | None = Field(default=None, description="--dtype for the prefill side.")
    prefill_threads: int | None = Field(
        default=None, ge=1, le=1024, description="--threads for the prefill side."
    )
    prefill_layers: Counts | None = Field(
        default=None, description="--layers for the prefill side."
    )
    prefill_nodes: Addresses = Field(default=(), description="--nodes for the prefill side.")
    prefill_memory: Sizes = Field(default=(), description="--memory for the prefill side.")
    prefill_shape: int | None = Field(
        default=None,
        ge=1,
        le=1 << 16,
        description="Pad prefill chunks to this many tokens.",
    )
    handoff_tokens: int = Field(
        default=32, ge=1, description="Uncached tokens that a prompt needs to be handed off."
    )
    staging_tokens: int | None = Field(
        default=None, ge=1, description="KV on its way to the decode side. Default: one context."
    )
    tokenizer: PathText | None = Field(
        default=None, description="A tokenizer's folder, file or Hub id. Default: the model's own."
    )
    chat_template: PathText | None = Field(
        default=None, description="A Jinja chat template, or its file. Default: the model's own."
    )
    revision: str | None = Field(default=None, description="The Hub branch, tag or commit.")
    random_weights: Annotated[str, ANY_CASE] | None = Field(
        default=None,
        description="Time a config.json with no weights: auto, bfloat16, q4_k or another type.",
    )
    rope_theta: float | None = Field(
        default=None,
        gt=1,
        lt=1e30,
        description="RoPE's base for a llama2.c checkpoint. Default: 10000.",
    )

    @field_validator("*", mode="before")
    @classmethod
    def _check_large_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        is_large = cls.model_fields[name].annotation in (int, int | None) or name == "rope_theta"
        return refuse_grouped_digits(value) if is_large else value

    def model_post_init(self, context: Any) -> None:
        counts = self._stage_counts()
        if len(set(counts.values())) > 1:
            given = " and ".join(f"{name} gives {count}" for name, count in counts.items())
            raise StagelineError(f"The number of stages is unclear: {given}. Make them agree.")
        if self.runtime == "inline" and (self.address or self.nodes):
            raise StagelineError(
                "address and nodes need Ray, but runtime='inline'; drop one of them."
            )
        if self.kernels == "cpu" and "cuda" in self.device:
            raise StagelineError(f"kernels='cpu' cannot run on {self.device!r}; use device='cpu'.")
        if self.kv_store is not None and (not self.kv_store or "\0" in self.kv_store):
            raise StagelineError(f"kv_store={self.kv_store!r} is no folder; name one, or drop it.")
        if not self.prefix_cache and (self.kv_store or self.kv_copies > 1):
            name = "kv_store" if self.kv_store else "kv_copies"
            raise StagelineError(f"{name} needs the prefix cache, which is off; drop one of them.")
        if self.prefill_stages:
            try:
                self.prefill_side()
            except StagelineError as error:
                raise StagelineError(f"On the prefill side: {error}") from None
        elif given := next((n for n, v in self if n.startswith("prefill_") and v), ""):
            raise StagelineError(f"{given} describes a second pipeline; set prefill_stages too.")

    def prefill_side(self) -> "Settings":
        """What the second pipeline is planned with. It takes on what is not set for it."""
        values = {name: value for name, value in self if not name.startswith("prefill_")}
        for name in ("stages", "layers", "nodes", "memory"):
            values[name] = getattr(self, f"prefill_{name}") or None
        for name in ("kernels", "dtype", "threads"):
            values[name] = getattr(self, f"prefill_{name}") or values[name]
        values["device"] = self.prefill_device or self.devices[0].partition(":")[0]
        if self.prefill_device and not self.prefill_kernels and self.kernels != "reference":
            values["kernels"] = "auto"
        values["runtime"] = "inline" if self.runtime == "inline" else "ray"
        values |= {"chunk": self.prefill_shape or self.chunk, "goal": None}
        values["speculate"] = "mtp" if self.speculate == "mtp" else "off"  # for the head's KV
        return Settings(**values)

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(self.device.split(","))

    @property
    def num_stages(self) -> int | None:
        """As any of the settings fixes it."""
        return next(iter(self._stage_counts().values()), None)

    @property
    def is_by_hand(self) -> bool:
        return bool(self.nodes) or len(self.devices) > 1 or ":" in self.device

    @property
    def may_mix_devices(self) -> bool:
        """Whether CPUs may take the layers that GPUs cannot hold."""
        return self.device == self.kernels == "auto" and not self.exact

    def _stage_counts(self) -> dict[str, int]:
        lists = {"device": self.devices, "nodes": self.nodes, "memory": self.memory}
        counts = {name: len(values) for name, values in lists.items() if len(values) > 1}
        counts |= {"layers": len(self.layers)} if self.layers else {}
        return counts | ({f"stages={self.stages}": self.stages} if self.stages else {})

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], /, **overrides: Any) -> "Settings":
        """Read a file whose keys are these names. The keywords win over the file."""
        from coordinator.config_file import read_config

        return read_config(cls, path, overrides)
