"""Whose KV a saved prefix holds, and whether today's pipeline would compute the same."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from coordinator.deployment.exactness import ARITHMETIC_VERSION
from coordinator.deployment.fingerprint import is_same_model
from coordinator.kv_transfer.prefix_file import PrefixFile
from coordinator.kv_transfer.prefix_segment import Entry
from coordinator.text.tokenizer import Tokenizer
from stages.errors import StagelineError
from stages.model.spec import MTP


class Identity:
    def __init__(
        self,
        model: str,
        fingerprint: Callable[[], str],
        tokenizer: Tokenizer | None,
        vocab_size: int,
        forms: Sequence[Mapping[str, Entry]],
        form_notes: Mapping[str, str],
    ) -> None:
        self._model, self._find_fingerprint = model, fingerprint
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._page_shapes = [*map(_pages, forms)]
        self._key = {  # stored KV is used only if these agree, as well as the fingerprint
            "mtp": "",  # a multi-token head's states make another form
            **form_notes,
            "arithmetic_version": str(ARITHMETIC_VERSION),
            "adapters": "",  # whatever is applied on top of the weights
        }

    def notes(self, salt: bytes) -> dict[str, str]:
        """For a file's first segment."""
        model = {"model": self._model, "fingerprint": self._fingerprint}
        return model | self._key | {"cache_salt": _digest(salt)}

    def meaning(self, token_ids: Sequence[int]) -> str:
        """A hash of the tokens' text, which another tokenizer would not give."""
        if (tokenizer := self._tokenizer) is None:
            return ""
        return _digest(b"\0".join(map(tokenizer.token_bytes, token_ids)))

    def is_current(self, saved: PrefixFile) -> bool:
        has_key = self._key.items() <= ({"mtp": ""} | saved.metadata).items()
        return has_key and self._is_same_model(saved) is True

    def can_extend(self, saved: PrefixFile, salt: bytes) -> bool:
        return self.is_current(saved) and saved.metadata.get("cache_salt") == _digest(salt)

    def check_model(self, saved: PrefixFile) -> None:
        """Refuses a file that is known to be of another model."""
        if saved.segments and (sign := self._sign_of_another(saved)):
            raise StagelineError(
                f"{saved.path} was saved from another model, {sign}: "
                f"{saved.metadata.get('model')!r:.120}. Load it into that one, or use another path."
            )

    def check_salt(self, saved: PrefixFile, salt: bytes) -> None:
        """Under another salt, other requests could tell what it holds. An unsalted one is open."""
        if saved.metadata.get("cache_salt", "") not in ("", _digest(salt)):
            raise StagelineError(
                f"{saved.path} was saved with {'another' if salt else 'a'} cache_salt. "
                "Give the same one, or use another path."
            )

    @cached_property
    def _fingerprint(self) -> str:
        return self._find_fingerprint()

    def _is_same_model(self, saved: PrefixFile) -> bool | None:
        return is_same_model(saved.metadata.get("fingerprint", ""), self._fingerprint)

    def _sign_of_another(self, saved: PrefixFile) -> str | None:
        if self._is_same_model(saved) is False:
            return "or with another quantize or dtype"
        if not all(0 <= token_id < self._vocab_size for token_id in saved.token_ids):
            return "which has a larger vocabulary"
        if self.is_current(saved):
            return None
        if _pages(saved.segments[0].layers) not in self._page_shapes:
            return "whose KV has other shapes"
        for segment in saved.segments if self._tokenizer else ():
            if segment.metadata.get("tokenizer", "") not in ("", self.meaning(segment.token_ids)):
                return "which has another tokenizer"
        return None


def _pages(layers: Mapping[str, Entry]) -> dict[str, tuple[int, ...]]:
    """The model's own. It is the same with a multi-token head and without."""
    return {name: entry.shape[1:] for name, entry in layers.items() if MTP not in name}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32] if data else ""
