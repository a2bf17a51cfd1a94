"""A pipeline's settings. A keyword and its command-line flag share a name."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from coordinator.validated import Validated
from stages.step import BLOCK_SIZE

PathText = Annotated[
    str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
]


class Settings(Validated):
    stages: int | None = Field(
        default=None, ge=1, description="Stages. Default: one per GPU, or one."
    )
    layers: tuple[int, ...] | None = Field(
        default=None,
        min_length=1,
        description="Layers on each stage, such as 17,15. Default: balanced.",
    )
    runtime: Literal["auto", "ray", "inline"] = Field(
        default="auto", description="auto, ray or inline. auto uses Ray for more than one stage."
    )
    address: str | None = Field(
        default=None, description="A running Ray to join, or auto. Default: start a local one."
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    threads: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Threads per stage. Default: the cores, shared out.",
    )
    kernels: Literal["auto", "reference", "cpu", "cuda"] = Field(
        default="auto", description="auto, cpu, cuda or reference."
    )
    exact: bool = Field(
        default=False, description="Fail unless the output is the same for every split."
    )
    quantize: Literal["q8_0", "q4_0"] | None = Field(
        default=None, description="q8_0 or q4_0 quantises float weights as they load."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        default="auto",
        description="float32, float16 or bfloat16 for float weights. auto keeps the file's.",
    )
    context: int | None = Field(
        default=None,
        ge=2,
        description="Most tokens in one sequence. Default: the model's, if it fits.",
    )
    kv_tokens: int | None = Field(
        default=None,
        ge=BLOCK_SIZE,
        description="Tokens of KV, shared by all requests and the prefix cache.",
    )
    chunk: int | None = Field(
        default=None, ge=1, le=1 << 16, description="Most prompt tokens in one Step."
    )
    max_running: int = Field(
        default=256, ge=1, le=4096, description="Most requests generating at once."
    )
    prefix_cache: bool = Field(default=True, description="Reuse the KV of prompts seen before.")
    tokenizer: PathText | None = Field(
        default=None, description="A tokenizer's folder, file or Hub id. Default: the model's own."
    )
    chat_template: PathText | None = Field(
        default=None, description="A file with a Jinja chat template. Default: the model's own."
    )
    revision: str | None = Field(default=None, description="The Hub branch, tag or commit.")
    random_weights: str | None = Field(
        default=None,
        description="Time a config.json with no weights: auto, bfloat16, q4_k or another type.",
    )
    rope_theta: float | None = Field(
        default=None,
        gt=1,
        lt=1e30,
        description="RoPE's base for a llama2.c checkpoint. Default: 10000.",
    )

    @field_validator("layers", mode="before")
    @classmethod
    def _split_counts(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator(
        "runtime", "device", "kernels", "quantize", "dtype", "random_weights", mode="before"
    )
    @classmethod
    def _ignore_case(cls, value: Any) -> Any:
        return str(value).removeprefix("torch.").lower()

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str) -> str:
        kind, _, index = value.partition(":")
        if value not in ("auto", "cpu", "cuda") and not (kind == "cuda" and index.isdecimal()):
            raise ValueError("it should be 'auto', 'cpu', 'cuda' or 'cuda:N'")
        return value
