"""llama2.c's tokenizer.bin: the longest length, then each piece's score, length and bytes."""

import struct
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from coordinator.text.tokenizer import Tokenizer
from coordinator.text.tokenizers.sentencepiece import build_sentencepiece
from stages.checkpoints.storage.small_files import read_bytes
from stages.errors import damaged

BOS, EOS = 1, 2
_ENTRY = struct.Struct("<fI")
_MARKERS = ["<unk>", "<s>", "</s>"]  # the file has the last two between newlines
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


class Llama2cTokenizer(Tokenizer):
    """It has no chat template, since most such models only continue text."""

    def __init__(self, path: Path, pieces: Sequence[str], scores: Sequence[float]) -> None:
        self.path = path
        fixed = _MARKERS + _BYTES
        backend = build_sentencepiece([*fixed, *pieces[len(fixed) :]], scores, " ", adds_space=True)
        backend.add_special_tokens([tokenizers.AddedToken(m, normalized=False) for m in _MARKERS])
        super().__init__(backend, bos_id=BOS, eos_id=EOS, prefix_ids=[BOS], template=None)
        self.vocab_size = len(pieces)


def read_llama2c_tokenizer(path: Path) -> Llama2cTokenizer:
    data, at = read_bytes(path, most=1 << 24), 4
    pieces, scores = [], []
    while at + _ENTRY.size <= len(data):
        score, length = _ENTRY.unpack_from(data, at)
        start, at = at + _ENTRY.size, at + _ENTRY.size + length
        pieces.append(data[start:at].decode(errors="replace"))
        scores.append(score)
    if at != len(data) or len(pieces) < len(_MARKERS + _BYTES):
        raise damaged(path, "it is not a whole llama2.c tokenizer")
    return Llama2cTokenizer(path, pieces, scores)
