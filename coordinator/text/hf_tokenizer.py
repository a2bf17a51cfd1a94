"""A tokenizer from Hugging Face's files."""

from typing import Any

import tokenizers

from coordinator.text.template import ChatTemplate
from coordinator.text.tokenizer import Tokenizer
from stages.checkpoints.fields import Fields
from stages.checkpoints.files import Files, read_fields
from stages.checkpoints.small_files import read_text
from stages.checkpoints.tensor import damaged
from stages.errors import first_line

_MARKERS = ("bos_token", "eos_token", "unk_token", "pad_token")


def read_hf_tokenizer(files: Files, name: str = "tokenizer.json") -> Tokenizer:
    path = files.fetch(name)
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, first_line(error)) from None
    config = read_fields(files, "tokenizer_config.json")
    older = read_fields(files, "special_tokens_map.json")
    texts = {key: _content(config.get(key, older.get(key))) for key in _MARKERS}
    markers = {key: text for key, text in texts.items() if text is not None}
    ids = {key: backend.token_to_id(text) for key, text in markers.items()}
    bos_id = ids.get("bos_token")
    templates = _template_sources(files, config)
    template = templates.get("default")
    return Tokenizer(
        backend,
        bos_id=bos_id,
        eos_id=ids.get("eos_token"),
        prefix_ids=_prefix_ids(backend, config, bos_id),
        template=ChatTemplate(template, markers, templates.get("tool_use")) if template else None,
    )


def _content(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _prefix_ids(backend: tokenizers.Tokenizer, config: Fields, bos_id: int | None) -> list[int]:
    """What goes before raw text. An EOS after it would end the reply before it began."""
    backend.no_padding()
    added = backend.post_process(tokenizers.Encoding(), add_special_tokens=True).ids
    if bos_id is not None and (bos_id in added or (not added and config.get("add_bos_token"))):
        return [bos_id]
    return added[:1] if bos_id is None else []


def _template_sources(files: Files, config: Fields) -> dict[str, str]:
    if "chat_template.jinja" in files.names:
        return {"default": read_text(files.fetch("chat_template.jinja"))}
    source = config.get("chat_template") or read_fields(files, "chat_template.json").get(
        "chat_template"
    )
    named = {"default": source}
    if isinstance(source, list):
        named = {
            str(item.get("name")): item.get("template") for item in source if isinstance(item, dict)
        }
    return {name: text for name, text in named.items() if isinstance(text, str)}
