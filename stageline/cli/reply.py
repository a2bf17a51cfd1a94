"""Streams one reply to stdout, then reports its speed."""

from coordinator.coordinator import Coordinator
from coordinator.frontend.prompt_reader import Prompt
from coordinator.results import Completion
from coordinator.sampling import Sampling
from stageline.terminal import note, plural, show


def stream_reply(llm: Coordinator, prompt: Prompt, sampling: Sampling) -> Completion:
    """A model with no tokenizer shows its token ids."""
    with llm.stream(prompt, sampling) as stream:
        try:
            for delta in stream:
                show(delta.text if llm.tokenizer else "".join(f"{i} " for i in delta.token_ids))
        finally:
            show("\n")
    assert stream.completion is not None
    report_speed(stream.completion)
    return stream.completion


def report_speed(done: Completion) -> None:
    cached = f" ({done.cached_tokens:,} cached)" if done.cached_tokens else ""
    prefill = _rate(done.prompt_tokens - done.cached_tokens, done.prefill_s)
    decode = _rate(len(done.token_ids) - 1, done.decode_s)  # prefill yields the first token
    cut = "; cut off by max_tokens or the context" if done.finish_reason == "length" else ""
    note(
        f"prefill: {plural(done.prompt_tokens, 'token')}{cached}{prefill}; "
        f"decode: {plural(len(done.token_ids), 'token')}{decode}{cut}"
    )


def _rate(count: int, seconds: float) -> str:
    return f", {count / seconds:,.1f} tokens/s" if count > 0 and seconds > 0 else ""
