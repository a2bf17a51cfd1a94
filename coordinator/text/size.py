"""The limit on one text, for each byte of which the tokenizer takes about 100 of memory."""

from stages.errors import StagelineError

MAX_TEXT_BYTES = 4 << 20
_BYTES_PER_TOKEN = 8  # twice what prose has, so that a longer context can still be filled


def check_text_size(text: str, context: int) -> None:
    """A long run of blanks or dashes makes few tokens, so counting those is not enough."""
    most = max(MAX_TEXT_BYTES, _BYTES_PER_TOKEN * context)
    if 4 * len(text) > most and (size := len(text.encode(errors="replace"))) > most:
        raise StagelineError(
            f"The prompt has {size:,} bytes, and the limit is {most:,}. Shorten it, or give "
            "token ids."
        )
