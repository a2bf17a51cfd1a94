"""stageline run"""

import dataclasses
import json
import sys
from typing import Annotated

import typer

from coordinator.coordinator import Coordinator
from coordinator.frontend.prompt_reader import Prompt
from coordinator.sampling import Sampling
from coordinator.settings import Settings
from stageline.cli.loading import open_coordinator
from stageline.cli.options import Model, with_flags
from stageline.cli.prompt_cache import CachePath, RunCache
from stageline.cli.reply import report_speed, stream_reply
from stageline.terminal import show
from stages.checkpoints.storage.small_files import decode_text
from stages.errors import StagelineError

_MAX_STDIN_BYTES = 1 << 26


@with_flags()
def run(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from stdin.")],
    *,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    ids: Annotated[bool, typer.Option("--ids", help="The prompt is token ids: 1,52,7.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the Completion as JSON.")] = False,
    prompt_cache: CachePath = None,
    sampling: Sampling,
    settings: Settings,
) -> None:
    """Answer one prompt. Log-probabilities are printed as JSON."""
    text = _read_stdin() if prompt == "-" else prompt
    if system is not None and (raw or ids):
        raise StagelineError("--system needs the chat template; drop --raw and --ids.")
    given: Prompt = _parse_ids(text) if ids else text
    cache = RunCache(prompt_cache, sampling.cache_salt)
    with open_coordinator(model, settings) as llm:
        cache.load(llm)
        if isinstance(given, str) and not raw:
            given = _apply_template(llm, given, system)
        if as_json or sampling.wants_logprobs:
            completion = llm.generate(given, sampling)
            show(json.dumps(dataclasses.asdict(completion)) + "\n")
            report_speed(completion)
        else:
            completion = stream_reply(llm, given, sampling)
        cache.save(llm, given, completion)


def _apply_template(llm: Coordinator, text: str, system: str | None) -> Prompt:
    if system is None and not (llm.tokenizer and llm.tokenizer.template):
        return text
    opening = [] if system is None else [{"role": "system", "content": system}]
    return llm.chat_prompt([*opening, {"role": "user", "content": text}])


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(_MAX_STDIN_BYTES + 1)
    if len(data) > _MAX_STDIN_BYTES:
        raise StagelineError(f"The prompt is over {_MAX_STDIN_BYTES:,} bytes. Shorten it.")
    return decode_text(data, "The prompt")


def _parse_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise StagelineError(f"{text!r:.80} is not a list of token ids; write 1,52,7.") from None
