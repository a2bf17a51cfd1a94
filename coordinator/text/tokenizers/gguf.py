"""A GGUF file's own tokenizer, rebuilt on `tokenizers`."""

from dataclasses import replace
from typing import Any

import tokenizers

from coordinator.text.chat.formats.gemma import Gemma4
from coordinator.text.chat.template import ChatTemplate
from coordinator.text.tokenizer import TURN_ENDS, Tokenizer
from coordinator.text.tokenizers.byte_level import build_byte_level, merges_by_rank, usable_merges
from coordinator.text.tokenizers.sentencepiece import build_from_merges, build_sentencepiece
from coordinator.text.tokenizers.split_rules import SPLIT_RULES
from stages.checkpoints.config.fields import Fields
from stages.errors import StagelineError, damaged, first_line

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
# The originals' generation configs stop on these, and a GGUF file has room for only some.
_TEXT_ENDS = (
    *TURN_ENDS, "<|endoftext|>", "<|end_of_text|>", "<eos>", "<｜end▁of▁sentence｜>", "[EOS]",
    "[EOT]", "[e~[",
)  # fmt: skip
# Files often store these as plain tokens.
_MARKERS = {*_TEXT_ENDS, "<start_of_turn>", "<|im_start|>", "<bos>", "<|turn>"}
_KEEP_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")  # in Phi-3, unlike its role markers


def read_gguf_tokenizer(label: str, metadata: dict[str, Any]) -> Tokenizer | None:
    fields = Fields(label, metadata, "tokenizer.ggml.")
    kind = fields.text("model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("llama", "gpt2", "gemma4"):
        raise _unsupported(label, "tokenizer type", kind)
    is_sentencepiece = kind == "llama"
    if kind == "gpt2" and fields.text("pre", "missing") not in SPLIT_RULES:
        raise _unsupported(label, "tokenizer split rule", fields.text("pre", "missing"))
    tokens = fields.items("tokens", str)
    types = fields.items("token_type", int, len(tokens)) or [1] * len(tokens)
    scores = fields.items("scores", float, len(tokens)) or [0.0] * len(tokens)
    merges = fields.items("merges", str)
    # llama.cpp's converter shows these to its own parser. The originals hide them.
    hidden = {*Gemma4().markers, "<|tool_response>", "<tool_response|>"} if kind == "gemma4" else ()
    architecture = str(metadata.get("general.architecture"))
    eats_space = is_sentencepiece and architecture == "phi3"
    try:
        if is_sentencepiece:
            adds_bos, adds_space = True, bool(fields.get("add_space_prefix", True))
            backend = build_sentencepiece(tokens, scores, "▁", adds_space)
        elif kind == "gemma4":
            adds_space = bool(fields.get("add_space_prefix", False))
            adds_bos, backend = True, build_from_merges(tokens, merges, adds_space)
        else:
            adds_bos = SPLIT_RULES[fields.text("pre")].adds_bos
            backend = _byte_level(fields, tokens, merges, architecture)
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    token,
                    special=token_type != _USER_DEFINED or token in hidden,
                    normalized=False,
                    rstrip=eats_space and token not in _KEEP_SPACE_AFTER,
                )
                for token, token_type in zip(tokens, types)
                if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED) or token in _MARKERS
            ]
        )
    except Exception as error:  # the library raises nothing narrower
        raise damaged(label, f"its tokenizer cannot be built ({first_line(error)})") from None

    def token_id(key: str, usual: int | None = None) -> int | None:
        found = fields.get(key, usual if is_sentencepiece else None)
        return found if type(found) is int and 0 <= found < len(tokens) else None

    bos_id, template = token_id("bos_token_id", 1), metadata.get("tokenizer.chat_template")
    for_tools = Fields(label, metadata).text("tokenizer.chat_template.tool_use", "") or None
    # Early Gemma 4 files say that there is no BOS, and the model is useless without one.
    adds_bos = kind == "gemma4" or fields.get("add_bos_token", adds_bos)
    ends = [tokens[i] for i in map(token_id, ("eot_token_id", "eom_token_id")) if i is not None]
    return Tokenizer(
        backend,
        bos_id=bos_id,
        eos_id=token_id("eos_token_id", 2),
        prefix_ids=[bos_id] if bos_id is not None and adds_bos else [],
        template=ChatTemplate(template, None, for_tools) if isinstance(template, str) else None,
        end_markers=[*_TEXT_ENDS, *ends],
    )


def _byte_level(
    fields: Fields, tokens: list[str], merges: list[str], architecture: str
) -> tokenizers.Tokenizer:
    name, vocab = fields.text("pre"), {token: index for index, token in enumerate(tokens)}
    rule = SPLIT_RULES[name]
    rule = replace(rule, is_nfc=bool(fields.get("normalizer.nfc", rule.is_nfc)))
    if architecture == "smollm3":  # its files name a rule that differs from the original in this
        rule = replace(rule, prefers_whole_words=True)
    if name == "kimi-k2" and not merges:  # its original has none either
        return build_byte_level(vocab, merges_by_rank(vocab), rule)
    return build_byte_level(vocab, usable_merges(merges, vocab), rule)


def _unsupported(label: str, what: str, name: str) -> StagelineError:
    return StagelineError(
        f"{label} has the {what} {name[:60]!r}, which is not supported. Name the original model's "
        "folder or Hub id with tokenizer (--tokenizer)."
    )
