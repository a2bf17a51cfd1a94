"""Every chat format, and which one a model has."""

from collections.abc import Iterator

from coordinator.text.chat.formats.format import ChatFormat
from coordinator.text.chat.formats.gemma import Gemma4
from coordinator.text.chat.formats.harmony import Harmony
from coordinator.text.chat.formats.json_calls import (
    Granite,
    Hermes,
    Llama3,
    Mistral,
    MistralNamed,
    Nemotron,
    SmolLm3,
)
from coordinator.text.chat.formats.marked_calls import DeepSeekV3, DeepSeekV31, Kimi
from coordinator.text.chat.formats.nested_calls import MiniMaxM3
from coordinator.text.chat.formats.xml_calls import (
    Dsml,
    DsmlV4,
    Glm45,
    Glm47,
    MiMo,
    MiniMax,
    QwenXml,
)
from coordinator.text.chat.template import ChatTemplate
from coordinator.text.tokenizer import Tokenizer

# The first whose signs are all in the template is the model's. The last has none.
FORMATS = (
    Harmony(), Gemma4(), MiMo(), QwenXml(), Glm47(), Glm45(), MiniMaxM3(), MiniMax(), Dsml(),
    DsmlV4(), DeepSeekV3(), DeepSeekV31(), Kimi(), Nemotron(), MistralNamed(), Mistral(), Granite(),
    Llama3(), SmolLm3(), Hermes(),
)  # fmt: skip


def format_of(template: ChatTemplate, tokenizer: Tokenizer) -> ChatFormat:
    forms = formats_of(template)
    return next(own for own in forms if len(tokenizer.marker_ids(own.tokens)) == len(own.tokens))


def formats_of(template: ChatTemplate) -> Iterator[ChatFormat]:
    """Those that it may be of, where the vocabulary is not known."""
    return (form for form in FORMATS if all(sign in template.source for sign in form.signs))
