"""Text to token ids and back, on top of the `tokenizers` library."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from coordinator.text.chat.built_in import built_in_template
from coordinator.text.chat.template import ChatTemplate, Message
from coordinator.text.size import check_text_size
from coordinator.text.tokenizers.byte_level import BYTE_OF
from coordinator.text.tokenizers.control import ControlTokens
from coordinator.text.tokenizers.masking import MaskedBackend, encode
from stages.errors import StagelineError

# These are often listed nowhere. Gemma 4 ends a turn of calls by opening the first result.
TURN_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>",
    "<|tool_response>",
)  # fmt: skip
_HARMONY_ENDS = {"<|return|>", "<|call|>"}  # with these, <|end|> only ends a message of the turn
_GLM_ENDS = {"<|user|>", "<|observation|>"}  # GLM ends its turn by opening the next one
# Some vocabularies hold these as ordinary added tokens, and some templates do not name them.
_MARKUP = {
    *TURN_ENDS, "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>",
    "</tool_response>", "[THINK]", "[/THINK]", "｜DSML｜", "<dsml:", "</dsml:",
    "]<]minimax[>[", "<mm:think>", "</mm:think>",
}  # fmt: skip
_FILLERS = ("<unk>", "<pad>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# In the byte-level alphabet these stand for bytes that UTF-8 never has. DeepSeek's first models add
# them as tokens, which then match the letters themselves.
_NO_BYTES = frozenset("ÀÁõö÷øùúûüýþÿ")
_SAMPLE_CHARS = 1 << 16


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except AttributeError:
        raise StagelineError(
            f"{text!r:.80} is not Unicode text. Decode it as UTF-8 first."
        ) from None
    except UnicodeEncodeError as error:
        raise StagelineError(
            f"The text is not valid Unicode at {text[: error.start + 1][-40:]!r}. Decode it as "
            "UTF-8 first, and do not cut a character in half."
        ) from None
    return text


class Tokenizer:
    """Safe to share between threads. "Special" tokens are markers such as BOS or <|im_end|>."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        bos_id: int | None,
        eos_id: int | None,
        prefix_ids: Sequence[int],
        template: ChatTemplate | None,
        end_markers: Sequence[str] = TURN_ENDS,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        self._backend = backend  # never changed again, so it needs no lock
        self.bos_id, self.eos_id, self._end_markers = bos_id, eos_id, end_markers
        self._prefix_ids = list(prefix_ids)
        self.adds_bos = bos_id in self._prefix_ids
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self._added_ids = {token.content: i for i, token in added.items()}
        self.template = template or built_in_template(self._added_ids)
        if self._added_ids.keys() >= _HARMONY_ENDS:
            end_markers = [*{*end_markers, *_HARMONY_ENDS} - {"<|end|>"}]
        if "[gMASK]" in self._added_ids:
            end_markers = [*end_markers, *_GLM_ENDS]
        turn_ends = set(self.marker_ids(end_markers).values())
        self.stop_token_ids = frozenset(turn_ends if eos_id is None else {eos_id, *turn_ends})
        self.vocab_size: int = backend.get_vocab_size()
        self._anchor = next(i for i in range(self.vocab_size) if self._is_whole_text(i))
        self._bytes: dict[tuple[int, bool], bytes] = {}
        # Of the tokens seen so far inside a text, those that are whole characters and no marker.
        self.whole_texts: dict[int, str] = {}

    def encode(self, text: str, special: bool = False) -> list[int]:
        """No BOS is added. With `special`, a marker's text becomes that marker."""
        token_ids = encode(self._backend, check_unicode(text))
        if special or self.special_ids.isdisjoint(token_ids):
            return token_ids
        return self._without_markers.encode(text)

    def encode_prompt(self, text: str) -> list[int]:
        """As the model expects raw text: markers count, and BOS leads if the tokenizer says so."""
        return self.with_prefix(self.encode(text, special=True))

    def with_prefix(self, token_ids: list[int]) -> list[int]:
        has_prefix = token_ids[: len(self._prefix_ids)] == self._prefix_ids
        return token_ids if has_prefix else self._prefix_ids + token_ids

    def decode(self, token_ids: Iterable[int], special: bool = False) -> str:
        """Markers are left out unless `special`. An id with no token gives nothing."""
        pieces: list[bytes] = []
        for token_id in map(int, token_ids):
            if special or token_id not in self.special_ids:
                pieces.append(self.token_bytes(token_id, is_first=not pieces))
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, token_id: int, is_first: bool = False) -> bytes:
        """What a token adds to a text. Some tokenizers drop the space before the first word."""
        key = (token_id, is_first)
        if key not in self._bytes:
            self._bytes[key] = data = self._find_bytes(token_id, is_first)
            text = data.decode(errors="replace")
            if not (is_first or token_id in self.special_ids or "\ufffd" in text):
                self.whole_texts[token_id] = text
        return self._bytes[key]

    def marker_ids(self, markers: Iterable[str]) -> dict[str, int]:
        """Those of the markers that are tokens of their own."""
        return {marker: self._added_ids[marker] for marker in markers if marker in self._added_ids}

    def need_template(self) -> ChatTemplate:
        if self.template is None:
            raise StagelineError(
                "This model has no chat template. Give a raw prompt, or name a template file "
                "with chat_template (--chat-template)."
            )
        return self.template

    def render_chat(self, /, messages: Sequence[Message], **variables: Any) -> str:
        template = self.need_template().choose(bool(variables.get("tools")))
        ends = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        markers = {name: self._backend.id_to_token(i) for name, i in ends.items() if i is not None}
        return template.render(messages, markers | variables)

    def refuse_huge(self, text: str, context: int) -> None:
        if self.is_surely_longer(text, context):
            raise StagelineError(
                f"The prompt has {len(text):,} characters, far more than the context of "
                f"{context} tokens holds. Shorten it."
            )
        check_text_size(text, context)

    def is_surely_longer(self, text: str, num_tokens: int) -> bool:
        """A quick no for a huge text, which stops reading once it has seen enough."""
        if len(text) <= max(4 * _SAMPLE_CHARS, num_tokens):
            return False
        for start in range(0, len(text), _SAMPLE_CHARS):
            piece = text[start : start + _SAMPLE_CHARS]
            num_tokens -= len(self.encode(piece, special=True)) - 64  # a cut can add a few
            if num_tokens < 0:
                return True
        return False

    @cached_property
    def control(self) -> ControlTokens:
        """Made at first use, when the template is settled."""
        templates = (
            [self.template.choose(tools) for tools in (False, True)] if self.template else []
        )
        return ControlTokens(self._backend, "\n".join(t.source for t in templates), _MARKUP)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The special tokens that are never text: BOS, the stop tokens and fillers."""
        fillers = self.marker_ids(_FILLERS).values()
        return self.special_ids & {self.bos_id, *self.stop_token_ids, *fillers}

    @cached_property
    def framing_ids(self) -> frozenset[int]:
        """Those, and the special tokens with which the template frames turns."""
        return self.end_ids | self.special_ids & {*self.marker_ids(self.control.framing).values()}

    @cached_property
    def _without_markers(self) -> MaskedBackend:
        return MaskedBackend(self._backend, self.special_ids)

    def _find_bytes(self, token_id: int, is_first: bool) -> bytes:
        token = self._backend.id_to_token(token_id) if 0 <= token_id < 1 << 32 else None
        if token is None:
            return b""
        if token in _NO_BYTES and token in self._added_ids and self._decode([token_id]) == "\ufffd":
            return token.encode()
        before = [] if is_first else [self._anchor]
        text = self._decode([*before, token_id])[len(self._decode(before)) :]
        if "\ufffd" in text:  # perhaps part of a character
            if byte := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(byte[1])
            if all(char in BYTE_OF for char in token):
                return bytes(BYTE_OF[char] for char in token)
        return text.encode()

    def _is_whole_text(self, token_id: int) -> bool:
        text = self._decode([token_id])
        is_byte = _BYTE_TOKEN.fullmatch(self._backend.id_to_token(token_id) or "")
        return bool(text.strip()) and "\ufffd" not in text and not is_byte

    def _decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)


def pack_tokenizer(own: Tokenizer) -> str:
    """As JSON, for another process of this version. Equal tokenizers give equal text."""
    template = own.template and own.template.arguments
    ids = (own.bos_id, own.eos_id, own._prefix_ids, own.vocab_size)
    return json.dumps([own._backend.to_str(), *ids, own._end_markers, template])


def unpack_tokenizer(text: str) -> Tokenizer:
    backend, bos_id, eos_id, prefix_ids, vocab_size, end_markers, template = json.loads(text)
    tokenizer = Tokenizer(
        tokenizers.Tokenizer.from_str(backend),
        bos_id=bos_id,
        eos_id=eos_id,
        prefix_ids=prefix_ids,
        template=template and ChatTemplate(*template),
        end_markers=end_markers,
    )
    tokenizer.vocab_size = vocab_size
    return tokenizer
