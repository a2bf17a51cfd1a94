"""GGUF as it is published: several quantisations side by side, each perhaps in several parts."""

import logging
import re
from collections.abc import Sequence

from stages.checkpoints.gguf.header import GgufFile, read_gguf
from stages.checkpoints.storage.files import Files
from stages.errors import StagelineError

logger = logging.getLogger("stageline")

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# A vision tower, or an importance matrix, whose name has no weight type in it.
_NOT_A_MODEL = re.compile(r"mmproj|^(?!.*(q\d|f16|f32)).*imatrix", re.IGNORECASE)
# Heads that draft tokens for the model beside them, and cannot run alone.
_DRAFTER = re.compile(r"(^|/)(mtp|eagle3|dflash|dspark)[-/]", re.IGNORECASE)
_USUAL_TAG = "Q4_K_M"


def choose_gguf(files: Files, tag: str | None) -> str | None:
    """A file of the model that the tag names, or None if there are no GGUF files."""
    stems = {
        _PART.sub("", name)[: -len(".gguf")]: name
        for name in reversed(files.names)
        if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name)
    }
    stems = {stem: name for stem, name in stems.items() if not _DRAFTER.search(name)} or stems
    if tag is None and len(stems) <= 1:
        return next(iter(stems.values()), None)
    matches = _with_tag(list(stems), tag or _USUAL_TAG)
    if len(matches) != 1:
        problem = "holds several GGUF models" if tag is None else f"has no single file for {tag!r}"
        choices = ", ".join(sorted(matches or stems)[:30]) or "none"
        raise StagelineError(
            f"{files.label} {problem}. Its GGUF files are: {choices}. Add the end of one's name, "
            f"as in {files.label}:Q8_0."
        )
    if tag is None:
        logger.warning("Using %s. To choose another, add its type, as in :Q8_0.", stems[matches[0]])
    return stems[matches[0]]


def _with_tag(stems: Sequence[str], tag: str) -> list[str]:
    ending = re.escape(_PART.sub("", tag).removesuffix(".gguf"))
    matches = [stem for stem in stems if re.search(rf"(^|[-._/]){ending}$", stem, re.IGNORECASE)]
    plain = [stem for stem in matches if not re.search(rf"UD-{ending}$", stem, re.IGNORECASE)]
    whole = [stem for stem in matches if re.search(rf"(^|/){ending}$", stem, re.IGNORECASE)]
    return whole or plain or matches


def part_names(files: Files, name: str) -> list[str]:
    """All the parts, in order, given any one of them."""
    match = _PART.search(name)
    if match is None:
        return [name]
    names = [_PART.sub(f"-{i + 1:05}-of-{match[2]}", name) for i in range(int(match[2]))]
    present = set(files.names)
    for part in names:
        if part not in present:
            raise StagelineError(
                f"{files.label}/{part} is missing. Download all {len(names)} parts into one folder."
            )
    return names or [name]


def read_parts(files: Files, name: str) -> GgufFile:
    """The first part has the metadata, and each has some of the tensors."""
    parts = [read_gguf(*files.peek(part)) for part in part_names(files, name)]
    count = parts[0].metadata.get("split.count") or 1
    if count != len(parts) and count != 1:
        raise StagelineError(
            f"{files.label}/{name} is one of {count!r:.20} parts. Keep them in one folder, under "
            "their original names, which end like -00001-of-00003.gguf."
        )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return GgufFile(parts[0].metadata, tensors)
