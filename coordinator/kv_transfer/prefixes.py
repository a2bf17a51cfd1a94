"""Saves and loads prefixes. Tokens and messages are the user's data, and KV is only a cache."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from coordinator.engine.runner import Runner
from coordinator.kv_transfer import prefix_file
from coordinator.kv_transfer.prefix_file import Messages, PrefixFile
from coordinator.kv_transfer.prefix_identity import Identity
from coordinator.kv_transfer.prefix_kv import PrefixKV, wait_for
from coordinator.kv_transfer.prefix_segment import DamagedError, Entry, Segment, written
from coordinator.kv_transfer.prefix_writer import PrefixWriter, protect_conversation
from coordinator.scheduler.request import Request
from coordinator.text.tokenizer import Tokenizer
from stages.errors import StagelineError
from stages.step import BLOCK_SIZE

# A conversation goes on from its end. Any other text may come again with another ending, or none.
_MOST_SNAPSHOTS = 3


class Prefixes:
    def __init__(
        self,
        model: str,
        runner: Runner,
        fingerprint: Callable[[], str],
        tokenizer: Tokenizer | None,
    ) -> None:
        self._runner, self._deployment = runner, runner.deployment
        self._spec, self._exactness = self._deployment.checkpoint.spec, self._deployment.exactness
        self._identify = partial(Identity, model, fingerprint, tokenizer, self._spec.vocab_size)
        self._form: tuple[PrefixKV, Identity] | None = None

    @property
    def _kv(self) -> PrefixKV:
        return self._current_form()[0]

    @property
    def _identity(self) -> Identity:
        return self._current_form()[1]

    def _current_form(self) -> tuple[PrefixKV, Identity]:
        if self._form is None or not self._form[0].is_current:
            kv = PrefixKV(self._runner)
            self._form = (kv, self._identify(kv.forms(), kv.notes))
        return self._form

    def save(self, token_ids: list[int], path: object, note: str, salt: str) -> int:
        self.check_pipeline()
        target = prefix_file.locate(path)
        if prefix_file.exists(target):  # what is refused is refused before any KV is computed
            with prefix_file.opened(target) as saved:
                protect_conversation(saved, [])
                self._identity.check_model(saved)
        with contextlib.closing(PrefixWriter(target)) as writer:
            count = len(token_ids) // BLOCK_SIZE
            self._replace(writer, self._request(token_ids, salt), count, [], note)
        return count * BLOCK_SIZE

    def load(self, path: object, salt: str) -> int:
        self.check_pipeline()
        with prefix_file.opened(prefix_file.locate(path)) as saved:
            if not saved.segments:
                raise DamagedError(saved.path, "it has no header")
            if not self.load_kv(saved, salt):
                self.compute_kv(saved, salt)
            return len(saved.token_ids)

    def check_pipeline(self) -> None:
        if not self._deployment.settings.prefix_cache:
            raise StagelineError("Saved prefixes need the prefix cache; use prefix_cache=True.")

    def load_kv(self, saved: PrefixFile, salt: str) -> bool:
        """False if the file is this model's, but its KV has to be computed again."""
        self._identity.check_model(saved)
        request, plan = self._stored_request(saved, salt), self._deployment.plan
        self._identity.check_salt(saved, request.cache_salt)
        for name, limit in (("context", plan.context), ("kv_tokens", plan.kv_tokens)):
            if request.num_prompt > limit:
                raise StagelineError(
                    f"{saved.path} holds {request.num_prompt} tokens, and {name} is {limit}. "
                    "Raise it."
                )
        segments = [segment for segment in saved.segments if segment.num_blocks]
        own = self._exactness.computed_by  # a pipeline without one has no exactness to lose
        is_foreign = own and any(segment.metadata.get("computed_by") != own for segment in segments)
        if is_foreign or not self._identity.is_current(saved):
            return False
        try:
            if not self._kv.fits(segments):
                raise DamagedError(saved.path, "its tensors do not have this model's shapes")
            with prefix_file.reading(saved.path):
                wait_for(self._kv.load(request, segments))
        except DamagedError:
            if saved.messages:  # a conversation does not go down with its cache
                return False
            raise
        return True

    def compute_kv(self, saved: PrefixFile, salt: str) -> None:
        request = self._stored_request(saved, salt)
        wait_for(self._kv.compute(request, request.num_prompt // BLOCK_SIZE))

    def renew(self, writer: PrefixWriter, saved: PrefixFile, salt: str) -> None:
        """Write all that the file holds again, with today's KV."""
        request, messages = self._stored_request(saved, salt), saved.messages
        note = "" if messages else saved.metadata.get("note", "")
        self._replace(writer, request, request.num_prompt // BLOCK_SIZE, messages, note)

    def save_messages(self, writer: PrefixWriter, messages: Messages, salt: str) -> None:
        """Only those that the file lacks are written, and nothing waits for a stage."""
        saved = writer.claim(messages)
        stored, empty = saved.messages, self._request([], salt)
        if (
            not self._identity.can_extend(saved, empty.cache_salt)
            or stored != messages[: len(stored)]
        ):
            notes = self._first_notes(empty, messages, "")
            destination, layers = writer.replacing(messages), self._kv.shapes(0, 0, 0)
        elif added := messages[len(stored) :]:
            notes = self._kv.notes | _conversation(added)
            destination, layers = writer.appending(messages), {}
        else:
            return
        with destination as file, written(writer.path, file, notes, [], layers):
            pass

    def save_kv(
        self, writer: PrefixWriter, messages: Messages, prompt: list[int], count: int, salt: str
    ) -> None:
        """Have so many of the prompt's blocks beside these messages, which have been saved."""
        saved, request = writer.claim(messages), self._request(prompt, salt)
        stored, wanted = saved.token_ids, prompt[: count * BLOCK_SIZE]
        if (
            not self._identity.can_extend(saved, request.cache_salt)
            or saved.rope_variant != request.rope_variant
            or stored[: len(wanted)] != wanted[: len(stored)]
            or (len(wanted) > len(stored) and self._is_wasteful(saved))
        ):
            self._replace(writer, request, count, messages, "")
        elif added := wanted[len(stored) :]:
            begin = partial(self._segment, writer, messages, None, added)
            wait_for(self._kv.save(request, len(stored) // BLOCK_SIZE, count, 1, begin))

    def _is_wasteful(self, saved: PrefixFile) -> bool:
        """Whether half of it is snapshots, which one more segment would leave unused."""
        num_stale = sum(len(segment.snapshots) for segment in saved.segments)
        return 2 * num_stale * self._kv.snapshot_bytes > saved.size

    def _request(self, token_ids: list[int], salt: str) -> Request:
        switch, key = self._spec.rope_switch, salt.encode(errors="surrogatepass")
        return Request(token_ids, len(token_ids), rope_switch=switch, cache_salt=key)

    def _stored_request(self, saved: PrefixFile, salt: str) -> Request:
        request = self._request(saved.token_ids, salt)
        request.rope_variant = saved.rope_variant
        return request

    def _replace(
        self, writer: PrefixWriter, request: Request, count: int, messages: Messages, note: str
    ) -> None:
        notes = self._first_notes(request, messages, note)
        token_ids = request.token_ids[: count * BLOCK_SIZE]
        begin = partial(self._segment, writer, messages, notes, token_ids)
        wait_for(self._kv.save(request, 0, count, 1 if messages else _MOST_SNAPSHOTS, begin))

    def _first_notes(self, request: Request, messages: Messages, note: str) -> dict[str, str]:
        notes = self._identity.notes(request.cache_salt) | _conversation(messages)
        return notes | {"rope_variant": str(request.rope_variant), "note": note}

    @contextlib.contextmanager
    def _segment(
        self,
        writer: PrefixWriter,
        messages: Messages,
        first_notes: Mapping[str, str] | None,
        token_ids: list[int],
        kv_notes: Mapping[str, str],
        layers: Mapping[str, Entry],
    ) -> Iterator[Segment]:
        """With the notes of a first segment it replaces the file, and without them it is added."""
        notes = {
            **(first_notes or {}),
            **kv_notes,
            "tokenizer": self._identity.meaning(token_ids),
            "computed_by": self._exactness.computed_by,  # only now, as a move may have come
        }
        with (
            writer.replacing(messages) if first_notes else writer.appending(messages) as file,
            written(writer.path, file, notes, token_ids, layers) as segment,
        ):
            yield segment


def _conversation(messages: Messages) -> dict[str, str]:
    return {"conversation": json.dumps({"messages": messages})} if messages else {}
