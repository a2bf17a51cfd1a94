"""Requests to the two routes of OpenAI's batch files, answered with no server."""

import json
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from coordinator.coordinator import Coordinator
from coordinator.frontend.prompt_reader import Prompt
from coordinator.results import Completion
from coordinator.sampling import Sampling
from stageline.loop_thread import LoopThread
from stageline.server.apis.chat import Chat
from stageline.server.apis.choices import Choices
from stageline.server.apis.completions import Completions
from stageline.server.apis.replies import Replies
from stageline.server.body import Json
from stageline.server.encoding import json_pieces

ROUTES: dict[str, type[Choices]] = {"/v1/chat/completions": Chat, "/v1/completions": Completions}


class Response(NamedTuple):
    body: Json
    completions: list[Completion]  # one for each choice


class Responder:
    """Writes responses on a thread of its own, which runs within a `with` block."""

    def __init__(self, llm: Coordinator, model: str) -> None:
        self._llm, self._model = llm, model
        self._loop = LoopThread("stageline-responder")

    def submit(
        self, request: Choices, prompts: Sequence[Prompt], choices: Sequence[Sampling]
    ) -> Future[Response]:
        """Given the request's `plan`. Cancelling the future cancels the replies."""
        replies = Replies(self._llm, self._model)
        replies.start(prompts, choices)
        return self._loop.submit(_respond(request, replies))

    def __enter__(self) -> "Responder":
        self._loop.start()
        return self

    def __exit__(self, *error: Any) -> None:
        self._loop.stop()


async def _respond(request: Choices, replies: Replies) -> Response:
    try:
        body = json.loads(b"".join(json_pieces(await request.whole(replies))))
        return Response(body, [*map(replies.completion, range(len(replies.streams)))])
    finally:
        replies.close()
