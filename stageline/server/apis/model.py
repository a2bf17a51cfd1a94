"""What the APIs need of a model. A Coordinator is one, and so is an edition in a fleet."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

from coordinator.frontend.prompt_reader import Prompt
from coordinator.sampling import Sampling
from coordinator.streams import AsyncStream
from coordinator.text.chat.template import Message
from coordinator.text.tokenizer import Tokenizer


class Model(Protocol):
    tokenizer: Tokenizer | None
    vocab_size: int

    @property
    def context(self) -> int: ...

    def chat_prompt(self, messages: Sequence[Message], **variables: Any) -> list[int]: ...

    def astream_choices(
        self, prompts: Sequence[Prompt], choices: Sequence[Sampling], abandoned: threading.Event
    ) -> list[AsyncStream]: ...
