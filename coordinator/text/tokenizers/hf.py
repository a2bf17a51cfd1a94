"""A tokenizer from Hugging Face's files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from coordinator.text.chat.template import ChatTemplate
from coordinator.text.tokenizer import Tokenizer
from coordinator.text.tokenizers.byte_level import build_byte_level, usable_merges
from coordinator.text.tokenizers.split_rules import SPLIT_RULES
from coordinator.text.tokenizers.tiktoken import read_tiktoken
from stages.checkpoints.config.fields import Fields
from stages.checkpoints.storage.files import Files, read_fields
from stages.checkpoints.storage.small_files import read_json, read_text
from stages.errors import StagelineError, damaged, first_line

# In the order in which transformers adds those that are new.
_MARKERS = tuple(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# vocab.json and merges.txt do not say how text is cut into words. The tokenizer's class does.
_RULE_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}
# Unless the files say otherwise, these are <|endoftext|>.
_USUAL_MARKERS = {
    "gpt-2": ("bos_token", "eos_token", "unk_token"),
    "qwen2": ("eos_token", "unk_token", "pad_token"),
}
_CLASS_OF_FAMILY = dict.fromkeys(
    ("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"
)
_KIMI_CLASS = "TikTokenTokenizer"  # tiktoken.model does not say how text is cut either


def hf_tokenizer_file(files: Files) -> str | None:
    if "tiktoken.model" in files.names and _class_name(files) == _KIMI_CLASS:
        return "tiktoken.model"  # a tokenizer.json beside it is a conversion, and may shift ids
    if "tokenizer.json" in files.names:
        return "tokenizer.json"
    is_pair = "vocab.json" in files.names and "merges.txt" in files.names
    return "vocab.json" if is_pair and _split_rule(files) else None


def read_hf_tokenizer(files: Files, name: str) -> Tokenizer:
    config = read_fields(files, "tokenizer_config.json")
    settings = _marker_settings(files)
    if name == "vocab.json":
        backend = _from_merges(files, config)
        usual = _USUAL_MARKERS[str(_split_rule(files))]
        settings = dict.fromkeys(usual, "<|endoftext|>") | settings
    elif name == "tiktoken.model":
        backend = _from_ranks(files, config)
    else:
        source = read_text(path := files.fetch(name))
        with _blaming(path):
            backend = tokenizers.Tokenizer.from_str(source)
    texts = {key: _content(value) for key, value in settings.items() if key.endswith("_token")}
    markers = {key: text for key, text in texts.items() if text is not None}
    with _blaming(f"{files.label}/tokenizer_config.json"):
        _add_tokens(backend, files, config, _special_entries(settings))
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


@contextlib.contextmanager
def _blaming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except StagelineError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, first_line(error)) from None


def _class_name(files: Files) -> str:
    usual = _CLASS_OF_FAMILY.get(str(read_fields(files, "config.json").get("model_type")))
    name = str(read_fields(files, "tokenizer_config.json").get("tokenizer_class", usual))
    return name.removesuffix("Fast")


def _split_rule(files: Files) -> str | None:
    return _RULE_OF_CLASS.get(_class_name(files))


def _from_merges(files: Files, config: Fields) -> tokenizers.Tokenizer:
    rule = _split_rule(files)
    if rule is None or "merges.txt" not in files.names:
        raise StagelineError(
            f"{files.label}/vocab.json needs merges.txt beside it, and a tokenizer_class of "
            f"{' or '.join(_RULE_OF_CLASS)} in tokenizer_config.json. Or give a tokenizer.json."
        )
    vocab, merges = read_json(path := files.fetch("vocab.json")), files.fetch("merges.txt")
    with _blaming(path):
        adds_space = bool(config.get("add_prefix_space"))
        pairs = usable_merges(read_text(merges).splitlines(), vocab)
        return build_byte_level(vocab, pairs, SPLIT_RULES[rule], adds_space)


def _from_ranks(files: Files, config: Fields) -> tokenizers.Tokenizer:
    entries = config.get("added_tokens_decoder")
    if _class_name(files) != _KIMI_CLASS or not entries:
        raise StagelineError(
            f"{files.label}/tiktoken.model needs its tokenizer_config.json beside it, with an "
            f"added_tokens_decoder and the tokenizer_class {_KIMI_CLASS}. Or give a tokenizer.json."
        )
    with _blaming(f"{files.label}/tokenizer_config.json"):
        named = {int(token_id): _added(entry) for token_id, entry in entries.items()}
    with _blaming(path := files.fetch("tiktoken.model")):
        return read_tiktoken(path, named)


def _marker_settings(files: Files) -> dict[str, Any]:
    """As in transformers, the older file wins unless there is an added_tokens_decoder."""
    config, older = (
        read_json(files.fetch(name)) if name in files.names else {}
        for name in ("tokenizer_config.json", "special_tokens_map.json")
    )
    if "added_tokens_decoder" not in config:
        return config | {key: value for key, value in older.items() if value is not None}
    return config | {key: older[key] for key in _MARKERS if key in older and not config.get(key)}


def _special_entries(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each special token that the settings name, with its flags."""
    named = [settings.get(key) for key in (*_MARKERS, *settings) if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        named += listed.values() if isinstance(listed, dict) else listed
    return {text: t if isinstance(t, dict) else {} for t in named if (text := _content(t))}


def _add_tokens(
    backend: tokenizers.Tokenizer, files: Files, config: Fields, markers: dict[str, dict[str, Any]]
) -> None:
    """Those that only the smaller files name. As in transformers, new ones get the next ids."""
    entries = {int(i): entry for i, entry in config.get("added_tokens_decoder", {}).items()}
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    if not entries and "added_tokens.json" in files.names:
        listed = read_json(files.fetch("added_tokens.json")).items()
        entries = {i: {"content": t, "special": t in markers} for t, i in listed if t not in known}
    tokens = {entry["content"]: _added(entry) for _, entry in sorted(entries.items())}
    for text, flags in markers.items():
        if text not in known:
            token = _added(flags | {"content": text, "special": True})
            tokens.setdefault(text, token).special = True
    backend.add_tokens([token for text, token in tokens.items() if known.get(text) != token])


def _added(entry: dict[str, Any]) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(entry["content"], **{f: entry[f] for f in _FLAGS if f in entry})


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
