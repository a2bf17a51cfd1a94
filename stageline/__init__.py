"""Run one language model across several devices.

    from stageline import Coordinator, Sampling

    with Coordinator("HuggingFaceTB/SmolLM2-360M-Instruct", stages=2) as llm:
        print(llm.generate("The Nile is", Sampling(max_tokens=32)).text)

Names are imported at first use, so that importing this package is quick and changes nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stageline.origins import check_origins

if TYPE_CHECKING:
    from coordinator.chat_reply import ChatCompletion as ChatCompletion
    from coordinator.coordinator import Coordinator as Coordinator
    from coordinator.progress import Progress as Progress
    from coordinator.results import Completion as Completion
    from coordinator.results import Delta as Delta
    from coordinator.results import Event as Event
    from coordinator.results import StageStatus as StageStatus
    from coordinator.results import Status as Status
    from coordinator.results import StepRecord as StepRecord
    from coordinator.sampling import Sampling as Sampling
    from coordinator.settings import Settings as Settings
    from coordinator.streams import AsyncStream as AsyncStream
    from coordinator.streams import Stream as Stream
    from coordinator.text.tokenizer import Tokenizer as Tokenizer
    from coordinator.text.tokenizers.loading import load_tokenizer as load_tokenizer
    from stageline.batch.job import BatchResult as BatchResult
    from stageline.batch.job import run_batch as run_batch
    from stageline.batch.predictor import Predictor as Predictor
    from stageline.fleet.app import build_app as build_app
    from stages.errors import StagelineError as StagelineError

__version__ = "0.2.0"

_MODULE_OF = {
    "AsyncStream": "coordinator.streams",
    "BatchResult": "stageline.batch.job",
    "ChatCompletion": "coordinator.chat_reply",
    "Completion": "coordinator.results",
    "Coordinator": "coordinator.coordinator",
    "Delta": "coordinator.results",
    "Event": "coordinator.results",
    "Predictor": "stageline.batch.predictor",
    "Progress": "coordinator.progress",
    "Sampling": "coordinator.sampling",
    "Settings": "coordinator.settings",
    "StageStatus": "coordinator.results",
    "StagelineError": "stages.errors",
    "Status": "coordinator.results",
    "StepRecord": "coordinator.results",
    "Stream": "coordinator.streams",
    "Tokenizer": "coordinator.text.tokenizer",
    "build_app": "stageline.fleet.app",
    "load_tokenizer": "coordinator.text.tokenizers.loading",
    "run_batch": "stageline.batch.job",
}
__all__ = [*_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'stageline' has no attribute {name!r}")
    check_origins()
    globals()[name] = getattr(import_module(_MODULE_OF[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
