"""A reply's text as its tokens arrive: whole characters only, and nothing past a stop string."""

import codecs
from collections.abc import Collection, Sequence
from itertools import compress

from coordinator.text.tokenizer import Tokenizer


class ReplyText:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        is_new_text: bool = False,
        shown_ids: Collection[int] = (),  # markers that are kept in the text
    ) -> None:
        self._tokenizer, self._prompt, self._stops = tokenizer, tuple(prompt), stops
        self._partial = b""  # the beginning of a character
        # A reply continues its prompt's text, and so keeps a leading space. A chat turn does not.
        self._is_first = is_new_text or all(
            token_id in tokenizer.special_ids for token_id in prompt
        )
        self._held = ""  # it could be the beginning of a stop string
        self._is_shown: list[bool] = []  # markers count for stop strings, but are not shown
        self._shown_ids = shown_ids
        self.stop_string: str | None = None  # the one that has ended the reply

    def echo(self) -> str:
        """The prompt as the model read it, without the BOS in front."""
        prompt = self._prompt
        has_bos = self._tokenizer.adds_bos and prompt[0] == self._tokenizer.bos_id
        return self._tokenizer.decode(prompt[has_bos:], special=True)

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show."""
        is_plain = not (self._is_first or self._partial)
        if is_plain and (text := self._tokenizer.whole_texts.get(token_id)) is not None:
            return self._add(text, True) if self._stops else text
        is_shown = token_id not in self._tokenizer.special_ids or token_id in self._shown_ids
        data = self._tokenizer.token_bytes(token_id, self._is_first)
        if is_shown:
            self._is_first = False
            return self._add(self._decode(data), is_shown)
        return self._add(data.decode(errors="replace"), is_shown)

    def flush(self) -> str:
        """What was held back. A character that was cut off becomes U+FFFD."""
        return self._add(self._decode(b"", is_last=True), True) + self._release(len(self._held))

    def _decode(self, data: bytes, is_last: bool = False) -> str:
        data = self._partial + data
        text, num_read = codecs.utf_8_decode(data, "replace", is_last)
        self._partial = data[num_read:]
        return text

    def _add(self, text: str, is_shown: bool) -> str:
        if not self._stops:
            return text if is_shown else ""
        if self.stop_string is not None:
            return ""
        self._held += text
        self._is_shown += [is_shown] * len(text)
        # The stop string that is complete first wins, however the text is cut into tokens.
        found = [(i + len(s), i, s) for s in self._stops if (i := self._held.find(s)) >= 0]
        if found:
            _, start, self.stop_string = min(found)
            text, self._held = self._release(start), ""
            return text
        for start in range(len(self._held)):
            if any(stop.startswith(self._held[start:]) for stop in self._stops):
                return self._release(start)
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return text
