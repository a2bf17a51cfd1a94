"""A batch job: check the input, claim the output, and answer the rows that it lacks."""

import contextlib
import difflib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from coordinator.coordinator import Coordinator
from coordinator.sampling import Sampling
from coordinator.settings import Settings
from stageline.batch.answers import answer_rows
from stageline.batch.identity import describe_job
from stageline.batch.input_file import InputFile, open_input
from stageline.batch.output_file import OutputFile, open_output
from stageline.batch.report import describe_place, show_progress, temporary_warning
from stageline.batch.rows import KNOWN_FIELDS, Defaults
from stageline.terminal import note
from stages.errors import StagelineError

logger = logging.getLogger("stageline")
_MAX_IGNORED = 8  # names in the warning


@dataclass(frozen=True)
class BatchResult:
    path: Path  # the output, in full
    rows: int  # in the output, from every run
    errors: int  # rows that have an error instead of text
    resumed: int  # rows that earlier runs wrote


def run_batch(
    llm: Coordinator,
    in_path: str | os.PathLike[str],
    out_path: str | os.PathLike[str],
    sampling: Sampling | None = None,
    *,
    chat: bool = False,
    system: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
    quiet: bool = False,
) -> BatchResult:
    """Write one JSON line to `out_path` for each row of `in_path` that has none there yet.

    A row's own fields win over `sampling`. With `chat` or `system`, a text prompt is a user's
    message. `format` (jsonl, csv or text) and `encoding` are detected unless they are given.
    """
    if not isinstance(llm, Coordinator):
        raise StagelineError(f"Expected a Coordinator, not {llm!r:.80}; make one of the model.")
    defaults = Defaults.checked(sampling, chat, system)
    job = BatchJob(llm.status().model, llm.settings, defaults, quiet)
    with open_input(Path(os.path.expanduser(in_path)), format, encoding) as source:
        return job.run(
            source, Path(os.path.expanduser(out_path)), lambda: contextlib.nullcontext(llm)
        )


@dataclass(frozen=True)
class BatchJob:
    model: str
    settings: Settings
    defaults: Defaults
    is_quiet: bool = False

    def run(
        self,
        source: InputFile,
        out_path: Path,
        open_llm: Callable[[], contextlib.AbstractContextManager[Coordinator]],
    ) -> BatchResult:
        """The model is opened only if both files are in order and some row is missing."""
        path = _checked_output(out_path, source.path)
        total, last_line = _survey(source)
        job = describe_job(source, self.model, self.settings, self.defaults)
        with open_output(path, job, last_line) as output:
            resumed = output.num_rows
            self._note(
                f"input: {source.path} ({source.format}), {resumed:,} of {total:,} rows done"
            )
            self._note(f"output: {describe_place(path)}")
            if warning := temporary_warning(path):
                logger.warning("warning: %s", warning)
            if resumed < total:
                with open_llm() as llm:
                    self._fill(llm, source, output, total)
        self._note(
            f"done: {total:,} rows ({total - resumed:,} new, {output.num_errors:,} with errors) "
            f"in {describe_place(path)}"
        )
        return BatchResult(path, output.num_rows, output.num_errors, resumed)

    def _fill(self, llm: Coordinator, source: InputFile, output: OutputFile, total: int) -> None:
        self.defaults.check_model(llm)
        missing = (row for row in source.rows() if not output.has(row.line))
        try:
            with (
                show_progress(output, total, self.is_quiet) as advance,
                contextlib.closing(answer_rows(llm, missing, self.defaults)) as answers,
            ):
                for row, answer in answers:
                    output.write(row, answer)
                    advance()
        except BaseException:
            self._note(f"stopped with {output.num_rows:,} of {total:,} rows; run again to go on")
            raise

    def _note(self, line: str) -> None:
        if not self.is_quiet:
            note(line)


def _checked_output(path: Path, in_path: Path) -> Path:
    if str(path) == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise StagelineError(
            f"The output {path} is not a regular file, which a job needs in order to resume. "
            "Give a name such as answers.jsonl."
        )
    if os.path.exists(path) and path.samefile(in_path):
        raise StagelineError(f"{path} is both the input and the output. Name another output.")
    return Path(os.path.realpath(path))


def _survey(source: InputFile) -> tuple[int, int]:
    """The number of rows, and the line of the last. It warns of fields that nothing reads."""
    total = last_line = 0
    ignored: set[str] = set()
    for row in source.rows():
        total, last_line = total + 1, row.line
        if len(ignored) < _MAX_IGNORED:
            ignored |= row.fields.keys() - KNOWN_FIELDS
    if not total:
        raise StagelineError(f"{source.path} has a header and no rows. Add at least one.")
    if ignored:
        names = (_with_suggestion(name[:60]) for name in sorted(ignored)[:_MAX_IGNORED])
        logger.warning("warning: These fields are ignored: %s.", ", ".join(names))
    return total, last_line


def _with_suggestion(name: str) -> str:
    close = difflib.get_close_matches(name.lower(), KNOWN_FIELDS, n=1, cutoff=0.8)
    return f"{name!r} (did you mean {close[0]!r}?)" if close else repr(name)
