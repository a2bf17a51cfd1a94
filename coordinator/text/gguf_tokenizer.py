"""A GGUF file's own tokenizer, rebuilt on `tokenizers`."""

from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from coordinator.text.template import ChatTemplate
from coordinator.text.tokenizer import Tokenizer
from stages.checkpoints.fields import Fields
from stages.checkpoints.tensor import damaged
from stages.errors import StagelineError, first_line

_CONTROL, _USER_DEFINED = 3, 4


def read_gguf_tokenizer(label: str, metadata: dict[str, Any]) -> Tokenizer | None:
    fields = Fields(label, metadata, "tokenizer.ggml.")
    kind, rule = fields.text("model", "none"), fields.text("pre", "gpt-2")
    if kind in ("none", "no_vocab"):
        return None
    if kind != "gpt2" or rule not in ("gpt-2", "smollm"):
        raise StagelineError(
            f"{label} has the tokenizer type {kind!r} with the split rule {rule!r}, which is not "
            "supported. Name the original model's tokenizer with tokenizer (--tokenizer)."
        )
    try:
        tokens = fields.get("tokens")
        merges = [tuple(merge.split(" ", 1)) for merge in fields.get("merges")]
        backend = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges))
        digits = [pre_tokenizers.Digits(individual_digits=True)] if rule == "smollm" else []
        words = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*digits, words])
        backend.decoder = decoders.ByteLevel()
        backend.add_tokens(
            [
                tokenizers.AddedToken(token, special=kind == _CONTROL, normalized=False)
                for token, kind in zip(tokens, fields.get("token_type", ()))
                if kind in (_CONTROL, _USER_DEFINED)
            ]
        )
    except Exception as error:  # the library raises nothing narrower
        raise damaged(label, f"its tokenizer cannot be built ({first_line(error)})") from None
    bos_id = min(fields.token_ids("bos_token_id"), default=None)
    template = metadata.get("tokenizer.chat_template")
    return Tokenizer(
        backend,
        bos_id=bos_id,
        eos_id=min(fields.token_ids("eos_token_id"), default=None),
        prefix_ids=[bos_id] if bos_id is not None and fields.get("add_bos_token") else [],
        template=ChatTemplate(template) if isinstance(template, str) else None,
    )
