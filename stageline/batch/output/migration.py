"""Jobs that began with a resume record of version 1. They go on as they began."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from coordinator.settings import Settings
from stageline.batch.defaults import Defaults
from stageline.batch.input.formats import Reading
from stageline.batch.input.input_file import InputFile
from stageline.batch.output.record import VERSION, Record
from stages.errors import unreadable

_MODEL_FILES = ("*.safetensors", "*.gguf", "*.bin", "*.jinja", "*config.json", "tokenizer.*")
_NUM_SAMPLES, _SAMPLE_BYTES = 16, 1 << 16
_SAMPLING_COLUMNS = frozenset({
    "cache_salt", "echo", "frequency_penalty", "ignore_eos", "json_object", "json_schema",
    "logit_bias", "logprobs", "max_tokens", "min_p", "presence_penalty", "repetition_penalty",
    "seed", "stop", "stop_token_ids", "temperature", "top_k", "top_logprobs", "top_p",
})  # fmt: skip


def as_begun(record: Record, reading: Reading, defaults: Defaults) -> tuple[Reading, Defaults]:
    """What was not said means what it meant then: raw prompts, and never the model's sampler."""
    sampling = defaults.sampling.replace(temperature=defaults.sampling.temperature)
    schema = record.job.get("json_schema")
    if schema and sampling.json_schema and _opened(schema) == _opened(sampling.json_schema):
        sampling = sampling.replace(json_schema=schema)
    chat = bool(record.job.get("chat")) if defaults.chat is None else defaults.chat
    return (
        replace(reading, format=reading.format or record.job.get("format"), is_version_1=True),
        replace(
            defaults,
            sampling=sampling,
            chat=chat,
            limits_completions=False,
            sampling_columns=_SAMPLING_COLUMNS,
        ),
    )


def with_commit(record: Record, model: str) -> Record:
    """Version 1 has no commit, but its day kept a Hub name at one, which the cache still tells."""
    job = dict(record.job)
    revision = job.pop("revision", None)
    if job.get("model") == model and revision is None:
        from stages.checkpoints.storage.hub_commit import pinned_commit

        commit = pinned_commit(model.partition(":")[0])
        job |= {"commit": commit.id} if commit else {}
    return replace(record, job=job, revision=revision)


def migrate(
    record: Record, job: Mapping[str, Any], source: InputFile, model: str, settings: Settings
) -> Record:
    """The record in today's terms. Each file is checked in the record's own way one last time."""
    known = {"chat": False, "temperature": 1.0} | record.job
    if known.get("input") == f"sha256:{source.sha256()}":
        known["input"] = job["input"]
    given = {
        "model": model,
        "tokenizer": settings.tokenizer,
        "chat_template": settings.chat_template,
    }
    for name, value in given.items():
        if value is not None and known.get(name) == _sampled(value):
            known[name] = job[name]
    if "commit" in job and "commit" not in known and settings.revision == record.revision:
        known["commit"] = job["commit"]
    return replace(record, job=known, version=VERSION)


def _opened(schema: str) -> Any:
    """A pydantic class gave a schema that did not forbid other properties."""
    forbidding = ("additionalProperties", False)
    return json.loads(schema, object_pairs_hook=lambda own: [p for p in own if p != forbidding])


def _sampled(name: str) -> str:
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        return name
    if path.name == "config.json":
        path = path.parent
    digest = hashlib.sha256()
    try:
        files = {f for kind in _MODEL_FILES for f in path.glob(kind)} if path.is_dir() else {path}
        for file in sorted(filter(Path.is_file, files)):
            size = file.stat().st_size
            digest.update(f"{size}:".encode())
            with file.open("rb") as opened:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                    opened.seek(start)
                    digest.update(opened.read(_SAMPLE_BYTES))
    except OSError as error:
        raise unreadable(path, error) from None
    return f"sampled:{digest.hexdigest()[:32]}"
