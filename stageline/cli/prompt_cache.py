"""--prompt-cache, which run and chat share."""

import json
from collections.abc import Sequence
from typing import Annotated

import typer

from coordinator import prefix_file
from coordinator.coordinator import Coordinator
from coordinator.intake import Prompt
from coordinator.results import Completion
from stageline.terminal import note, plural
from stages.errors import StagelineError
from stages.step import BLOCK_SIZE

CachePath = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Load KV from this file if it is there, and save to it."),
]
Messages = list[dict[str, str]]


class PromptCache:
    """KV can be computed again and a conversation cannot, so only --resume replaces one."""

    def __init__(self, path: str | None, resumes: bool = False) -> None:
        """What can be refused without the model is refused here."""
        self.messages: Messages = []
        self._path, self._exists, self._may_save = path, False, path is not None
        if path is None:
            if resumes:
                raise StagelineError("--resume needs a file; add --prompt-cache FILE.")
            return
        file = prefix_file.locate(path)
        self._exists = prefix_file.holds_anything(file)
        if self._exists:
            with prefix_file.opened(file, None) as prefix:
                stored = _read_messages(str(prefix.metadata.get("note")))
            self.messages, self._may_save = stored * resumes, resumes or not stored
        elif not file.parent.is_dir():
            raise StagelineError(f"There is no folder for --prompt-cache {path}. Make it first.")

    def load(self, llm: Coordinator) -> None:
        """A model that cannot save a prefix is refused now, and not after its reply."""
        if self._path is not None and self._exists:
            note(f"loaded {plural(llm.load_prefix(self._path), 'token')} from {self._path}")
            if not self._may_save:
                note("It holds a conversation and is left as it is. chat --resume goes on with it.")
        elif self._path is not None:
            llm.save_prefix([0], self._path)

    def save_prompt(self, llm: Coordinator, prompt: Prompt, done: Completion) -> None:
        if done.prompt_tokens - done.cached_tokens > BLOCK_SIZE:  # else the file has all of it
            self._save(llm, prompt, "")

    def save_conversation(self, llm: Coordinator, known: Sequence[int], messages: Messages) -> None:
        self._save(llm, known or [0], json.dumps({"messages": messages}))

    def _save(self, llm: Coordinator, prompt: Prompt, text: str) -> None:
        if self._path is not None and self._may_save:
            note(f"saved {plural(llm.save_prefix(prompt, self._path, note=text), 'token')}")


def _read_messages(text: str) -> Messages:
    try:
        return [dict(message) for message in json.loads(text)["messages"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
