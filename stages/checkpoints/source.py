"""What opening a model yields."""

from dataclasses import dataclass, field
from typing import Any

from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.config.generation import GenerationConfig
from stages.checkpoints.mtp import Mtp
from stages.checkpoints.storage.files import Files


@dataclass(frozen=True)
class ModelSource:
    checkpoint: Checkpoint
    files: Files  # where a tokenizer may be
    stop_token_ids: frozenset[int] = frozenset()  # those that the model's settings name
    gguf_metadata: dict[str, Any] | None = None  # holds a GGUF file's own tokenizer
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    mtp: Mtp = field(default_factory=Mtp)  # `checkpoint` is always without the head
