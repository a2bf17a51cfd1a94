"""Which parts of a conversation may hold control tokens: only the model's own markup."""

import functools
from collections.abc import Mapping
from typing import Any

from coordinator.text.chat.formats.format import ChatFormat
from coordinator.text.chat.messages import History
from coordinator.text.tokenizer import Tokenizer
from coordinator.text.tokenizers.control import Allowance, Quoter
from stages.errors import StagelineError


class Quoting:
    """For one prompt. It has to come before anything adds markup of its own to the messages."""

    def __init__(self, tokenizer: Tokenizer, form: ChatFormat, context: int) -> None:
        self._any, self._framing = _quoters(tokenizer, form)
        self._allowance = Allowance(context)

    def text(self, value: Any) -> Any:
        """A text, or lists and dicts of texts."""
        try:
            return self._any.quote(value, self._allowance)
        except RecursionError:
            raise StagelineError("A message or a tool nests too deeply. Flatten it.") from None

    def messages(self, messages: History) -> History:
        return [*map(self._message, messages)]

    def variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Those such as bos_token are meant as markers."""
        return {k: v if k.endswith("_token") else self.text(v) for k, v in variables.items()}

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        """A model can be made to repeat any text, so not even its own words may frame a turn."""
        role, content = message["role"], message["content"]
        own = {"role": role} if role.isidentifier() else {}  # some vocabularies make it a marker
        if role == "assistant":
            own["content"] = self._framing.quote(content, self._allowance)
        elif role == "tool":
            own["content"] = self._any.quote_listed(content, self._allowance)
        return self.text(message | dict.fromkeys(own)) | own


@functools.lru_cache(maxsize=8)
def _quoters(tokenizer: Tokenizer, form: ChatFormat) -> tuple[Quoter, Quoter]:
    control, markers = tokenizer.control, tokenizer.control.markers
    framing = {m for m, i in markers.items() if i in tokenizer.framing_ids}
    not_own = (framing | control.framing) - {*form.own_markers}
    return Quoter(markers, control.edits_texts, control.own_keys), Quoter(not_own)
