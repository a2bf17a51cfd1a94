"""Byte-level BPE, and the rules by which each family cuts text into words first."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # one space or symbol that a word takes along
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"


def _by_letters(digits: int, letters: str = r"\p{L}") -> str:
    words, symbols = f"(?i:{_ENDINGS})|{_LEAD}[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{symbols}[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _by_case(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"


@dataclass(frozen=True)
class SplitRule:
    patterns: tuple[str, ...]  # applied one after another
    prefers_whole_words: bool = False  # a word in the vocabulary is taken without merging
    adds_bos: bool = False  # unless the file says otherwise
    is_nfc: bool = False


SPLIT_RULES = {  # by tokenizer.ggml.pre
    name: rule
    for names, rule in {
        "gpt-2": SplitRule((_GPT2,)),
        "smollm refact starcoder": SplitRule((r"\p{N}", _GPT2)),
        "qwen2 deepseek-r1-qwen": SplitRule((_by_letters(1),), is_nfc=True),
        "qwen35": SplitRule((_by_letters(1, r"\p{L}\p{M}"),), is_nfc=True),
        "llama-bpe llama3 llama-v3": SplitRule((_by_letters(3),), True, adds_bos=True),
        "dbrx smaug-bpe": SplitRule((_by_letters(3),)),
        "tekken": SplitRule((_by_case(1),), True, adds_bos=True),
        "gpt-4o": SplitRule((_by_case(3, f"(?i:{_ENDINGS})?"),)),
    }.items()
    for name in names.split()
}


def usable_merges(merges: Sequence[str], vocab: Container[str]) -> list[tuple[str, str]]:
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    return [pair for pair in pairs if pair[0] + pair[1] in vocab]


def build_byte_level(
    vocab: dict[str, int], merges: Sequence[str], rule: SplitRule, adds_space: bool = False
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(
        models.BPE(vocab, usable_merges(merges, vocab), ignore_merges=rule.prefers_whole_words)
    )
    if rule.is_nfc:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in rule.patterns]
    is_built_in = adds_space and rule.patterns == (_GPT2,)  # there the space precedes the cutting
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=is_built_in)
    backend.pre_tokenizer = to_bytes if is_built_in else pre_tokenizers.Sequence([*cuts, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend
