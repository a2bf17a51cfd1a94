"""What each API has to say: which replies to generate, and how to write them."""

import secrets
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from coordinator.frontend.prompt_reader import Prompt
from coordinator.sampling import Sampling
from coordinator.text.constraints.pool import Grammars
from stageline.server.apis.model import Model
from stageline.server.apis.replies import Replies
from stageline.server.apis.store import Shelf
from stageline.server.body import Body
from stageline.server.encoding import to_json


class Events(NamedTuple):
    """Server-sent events. A failure on the way becomes the last of them."""

    written: AsyncIterator[bytes]
    pulse: Callable[[], bytes]  # one that says nothing new, to send between any two


class Exchange(Body):
    stream: bool = False

    @property
    def num_replies(self) -> int:
        return 1

    async def recall(self, shelf: Shelf) -> int:
        """Takes what the request refers to, before `plan`. Returns its size in bytes."""
        return 0

    @abstractmethod
    def plan(self, llm: Model) -> tuple[list[Prompt], list[Sampling]]:
        """Each prompt is continued once with each Sampling. This runs on a worker thread."""

    def compile_checks(self, replies: Replies, grammars: Grammars) -> None:
        """Of what a reply is held to only afterwards. This runs next, on a worker thread."""

    @abstractmethod
    async def whole(self, replies: Replies) -> dict[str, Any]:
        """The response's body, for `json_pieces`."""

    @abstractmethod
    def events(self, replies: Replies) -> Events: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def data_event(value: Any) -> bytes:
    return f"data: {to_json(value)}\n\n".encode()


def named_event(value: dict[str, Any]) -> bytes:
    return f"event: {value['type']}\n".encode() + data_event(value)
