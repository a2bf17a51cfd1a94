"""/tokenize, /detokenize and Anthropic's count of tokens."""

from typing import Any

from pydantic import Field, StrictInt

from coordinator.text.size import check_text_size
from coordinator.text.tokenizer import Tokenizer
from stageline.server.apis.chat import Conversation
from stageline.server.apis.messages import Messages
from stageline.server.apis.model import Model
from stageline.server.body import Body, Json
from stages.errors import StagelineError

_MAX_TOKENS = 1 << 20


class _Text(Body):
    samples = False

    prompt: str
    add_special_tokens: bool = True  # BOS, where the tokenizer has one


class _Tokens(Body):
    samples = False

    tokens: list[StrictInt] = Field(max_length=_MAX_TOKENS, fail_fast=True)


def tokenize(llm: Model, values: dict[str, Any]) -> tuple[Body, Json]:
    """Each of these returns the request as it was read, and the response."""
    context = llm.context
    body = (_Text if values.get("messages") is None else Conversation).read(values)
    if isinstance(body, Conversation):
        token_ids = body.prompt(llm)
    else:
        assert isinstance(body, _Text)
        tokenizer, most = _tokenizer(llm), max(2 * context, 1 << 17)
        check_text_size(body.prompt, context)
        if tokenizer.is_surely_longer(body.prompt, most):
            raise StagelineError(f"The prompt has over {most:,} tokens. Send it in pieces.")
        if body.add_special_tokens:
            token_ids = tokenizer.encode_prompt(body.prompt)
        else:
            token_ids = tokenizer.encode(body.prompt, special=True)
    return body, {"tokens": token_ids, "count": len(token_ids), "max_model_len": context}


def detokenize(llm: Model, values: dict[str, Any]) -> tuple[Body, Json]:
    body = _Tokens.read(values)
    for token_id in body.tokens:
        if not 0 <= token_id < llm.vocab_size:
            raise StagelineError(
                f"tokens={token_id!r:.40} is outside the model's vocabulary; use ids from 0 to "
                f"{llm.vocab_size - 1}."
            )
    return body, {"prompt": _tokenizer(llm).decode(body.tokens, special=True)}


def count_tokens(llm: Model, values: dict[str, Any]) -> tuple[Body, Json]:
    body = Messages.read(values)
    return body, {"input_tokens": len(body.prompt(llm))}


def _tokenizer(llm: Model) -> Tokenizer:
    if llm.tokenizer is None:
        raise StagelineError("This model has no tokenizer. Start the server with --tokenizer.")
    return llm.tokenizer
