"""--prompt-cache, for run and for chat. Without a path, neither class does anything.

What can be refused without the model is refused as they are made. A model or a place that cannot be
saved to is refused by `load`, and not after a reply.
"""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer

from coordinator.coordinator import Coordinator, parts_of, token_ids_of
from coordinator.frontend.prompt_reader import Prompt
from coordinator.kv_transfer import prefix_file
from coordinator.kv_transfer.prefix_file import Messages, PrefixFile
from coordinator.kv_transfer.prefix_writer import PrefixWriter, TakenError, remove_drafts
from coordinator.results import Completion
from stageline.terminal import note, plural
from stages.errors import StagelineError
from stages.step import BLOCK_SIZE

CachePath = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Load KV from this file if it is there, and save to it."),
]
NEXT_MESSAGE = {"role": "user", "content": "Hello"}  # stands for one that is not known yet
_LATER_TURNS = [NEXT_MESSAGE, {"role": "assistant", "content": "Hello"}] * 16


class RunCache:
    """It never writes to a chat's file."""

    def __init__(self, path: str | None, salt: str) -> None:
        self._path, self._salt = None if path is None else _prepare(path), salt
        self._saved_ids: Sequence[int] = ()
        if self._path:
            _read_messages(self._path)  # refuses what is not a saved prefix

    def load(self, llm: Coordinator) -> None:
        if (path := self._path) is None:
            return
        if not prefix_file.exists(path) or not path.stat().st_size:
            with _unless(TakenError):
                llm.save_prefix([0], path, cache_salt=self._salt)
            return
        with prefix_file.opened(path) as saved, contextlib.closing(PrefixWriter(path)) as writer:
            if saved.messages:
                self._path = None
            self._saved_ids = saved.token_ids
            _load(llm, saved, writer if self._path else None, self._salt)

    def save(self, llm: Coordinator, prompt: Prompt, done: Completion) -> None:
        """A hit may have come from the KV store, so it does not show that the file has it."""
        if self._path is None:
            return
        num_shared = _count_shared(self._saved_ids, token_ids_of(llm, prompt))
        if done.prompt_tokens - min(done.cached_tokens, num_shared) > BLOCK_SIZE:
            with _unless(TakenError):
                count = llm.save_prefix(prompt, self._path, cache_salt=self._salt)
                note(f"saved {plural(count, 'token')}")


class ChatCache:
    """It has the file until `close`. Without --resume, one with a conversation is only read."""

    def __init__(self, path: str | None, resumes: bool, salt: str) -> None:
        if resumes and path is None:
            raise StagelineError("--resume needs a file; add --prompt-cache FILE.")
        self._path, self._salt = None if path is None else _prepare(path), salt
        self._writer: PrefixWriter | None = None
        self.messages: Messages = []
        if self._path and (resumes or not _read_messages(self._path)):
            self._writer = PrefixWriter(self._path)
            self.messages = self._writer.claim(None if resumes else []).messages

    def load(self, llm: Coordinator) -> None:
        if writer := self._writer:
            parts_of(llm).prefixes.check_pipeline()
            if (saved := writer.claim(self.messages)).segments:
                _load(llm, saved, writer, self._salt)
            else:
                parts_of(llm).prefixes.save_messages(writer, self.messages, self._salt)
        elif self._path:
            with prefix_file.opened(self._path) as saved:
                _load(llm, saved, None, self._salt)

    def save(self, llm: Coordinator, messages: Messages, computed: list[int]) -> None:
        """The messages first. Then, of the tokens just computed, those that later prompts keep.

        A template may rewrite the last few turns, and KV for them would only have to be replaced.
        So it is tried on the next prompt, and on one that comes many turns later.
        """
        if self._writer is None:
            return
        prefixes, soon, later = parts_of(llm).prefixes, [], []
        prefixes.save_messages(self._writer, messages, self._salt)
        with contextlib.suppress(StagelineError):  # the next turn will say why
            soon = llm.chat_prompt([*messages, NEXT_MESSAGE])
            later = llm.chat_prompt([*messages, *_LATER_TURNS, NEXT_MESSAGE])
        if count := _count_shared(computed, soon, later) // BLOCK_SIZE:
            prefixes.save_kv(self._writer, messages, soon, count, self._salt)
        note(f"saved {plural(count * BLOCK_SIZE, 'token')}")

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _count_shared(*sequences: Sequence[int]) -> int:
    """The tokens that all of them begin with."""
    return sum(1 for _ in takewhile(lambda ids: len({*ids}) == 1, zip(*sequences)))


def _prepare(path: str) -> Path:
    file = prefix_file.locate(path)
    if not prefix_file.exists(file) and not file.parent.is_dir():
        raise StagelineError(f"There is no folder for --prompt-cache {path}. Make it first.")
    remove_drafts(file.parent)
    return file


def _read_messages(path: Path) -> Messages:
    if not prefix_file.exists(path):
        return []
    with prefix_file.opened(path) as saved:
        return saved.messages


def _load(llm: Coordinator, saved: PrefixFile, writer: PrefixWriter | None, salt: str) -> None:
    """KV that is out of date is computed again only where it can be kept, and so only once."""
    prefixes, count = parts_of(llm).prefixes, plural(len(saved.token_ids), "token")
    prefixes.check_pipeline()
    if prefixes.load_kv(saved, salt):
        note(f"loaded {count} from {saved.path}")
    elif writer:
        prefixes.compute_kv(saved, salt)
        note(f"loaded {count} from {saved.path}, and computed their KV again")
        with _unless(StagelineError):  # the file may be one that can only be read
            prefixes.renew(writer, saved, salt)
    if writer is None:
        note(
            f"{saved.path} holds a conversation and is left as it is. "
            "chat --resume goes on with it."
        )


@contextlib.contextmanager
def _unless(kind: type[StagelineError]) -> Iterator[None]:
    """A cache that cannot be saved does not fail the command."""
    try:
        yield
    except kind as error:
        note(f"not saved: {error}")
