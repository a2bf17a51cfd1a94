"""A batch job: check the input, claim the output, and answer the rows that it lacks."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coordinator.coordinator import Coordinator, parts_of
from coordinator.sampling import Sampling
from coordinator.settings import Settings
from stageline.batch.answers import answer_rows
from stageline.batch.defaults import Defaults
from stageline.batch.input.columns import Columns
from stageline.batch.input.formats import Reading
from stageline.batch.input.input_file import InputFile, open_input
from stageline.batch.input.rows import Row
from stageline.batch.input.survey import Survey
from stageline.batch.output import migration
from stageline.batch.output.forms import TABLES, choose_format
from stageline.batch.output.identity import Model, describe_job
from stageline.batch.output.output_file import open_output
from stageline.batch.output.pipe import STDOUT, is_pipe, open_pipe
from stageline.batch.output.record import Record
from stageline.batch.output.resuming import Ledger, checked_output, earlier_record, format_of_output
from stageline.batch.output.tables.journal import open_table
from stageline.batch.output.tally import Tally
from stageline.batch.report import describe_input, describe_place, show_progress, temporary_warning
from stageline.terminal import note
from stages.errors import StagelineError

logger = logging.getLogger("stageline")

OpenModel = Callable[[Settings], contextlib.AbstractContextManager[Coordinator]]


@dataclass(frozen=True)
class BatchResult:
    path: Path  # the output, in full
    rows: int  # in the output, from every run
    errors: int  # rows that have an error instead of text
    resumed: int  # replies of earlier runs that were kept
    commonest_error: str | None = None

    def raise_if_all_failed(self) -> None:
        if self.errors == self.rows:
            raise StagelineError(
                f"Every row failed, most of them like this. {self.commonest_error}"
            )


def run_batch(
    llm: Coordinator,
    in_path: str | os.PathLike[str],
    out_path: str | os.PathLike[str],
    sampling: Sampling | None = None,
    *,
    raw: bool = False,
    chat: bool | None = None,
    system: str | None = None,
    template: str | None = None,
    keep: str | Iterable[str] = (),
    chat_template_kwargs: Mapping[str, Any] | None = None,
    format: str | None = None,
    output_format: str | None = None,
    encoding: str | None = None,
    quiet: bool = False,
) -> BatchResult:
    """Answer each row of `in_path` that has no reply in `out_path` yet. "-" is stdin or stdout.

    A row's own fields win over `sampling`. A text prompt is a user's message if the model has a
    chat template: `raw` skips that, and `chat` or `system` insist on it. `template` makes the
    prompt of a row's columns, as in "{title}: {body}", and the columns in `keep` go into the
    output. `format` (jsonl, csv, parquet or text) and `output_format` (jsonl, csv, tsv or parquet)
    come from the files' names unless they are given.
    """
    if not isinstance(llm, Coordinator):
        raise StagelineError(f"Expected a Coordinator, not {llm!r:.80}; make one of the model.")
    reading = Reading(Columns(template, keep), format, encoding)
    defaults = Defaults.checked(sampling, chat, system, raw, chat_template_kwargs)
    status = llm.status()
    loaded = Model(status.model, status.revision, parts_of(llm).source)
    job = BatchJob(status.model, llm.settings, reading, defaults, output_format, quiet, loaded)
    return job.run(in_path, out_path, lambda _: contextlib.nullcontext(llm))


@dataclass(frozen=True)
class BatchJob:
    model_name: str
    settings: Settings
    reading: Reading
    defaults: Defaults
    output_format: str | None = None
    is_quiet: bool = False
    loaded: Model | None = None  # if it is, the job cannot choose its commit

    def run(
        self, in_path: str | os.PathLike[str], out_path: str | os.PathLike[str], open_llm: OpenModel
    ) -> BatchResult:
        """The model is opened only if both files are in order and some row needs it."""
        in_path, path = Path(os.path.expanduser(in_path)), Path(os.path.expanduser(out_path))
        if is_pipe(path):
            return self._run_to_pipe(in_path, path, open_llm)
        path = checked_output(path, in_path)
        earlier, job = earlier_record(path), self
        if earlier and earlier.first_version == 1:
            reading, defaults = migration.as_begun(earlier, self.reading, self.defaults)
            job = replace(self, reading=reading, defaults=defaults)
        with open_input(in_path, job.reading) as source:
            return job._run(source, path, earlier, open_llm)

    def _run(
        self, source: InputFile, path: Path, stored: Record | None, open_llm: OpenModel
    ) -> BatchResult:
        format = format_of_output(path, self.output_format, stored)
        survey = Survey(source, self.defaults)
        model, record, earlier = self._describe(source, stored)
        is_table = format in TABLES
        with open_table(path, format, source) if is_table else open_output(path, format) as output:
            if earlier_record(path) != stored:
                raise StagelineError(f"Another job has just written {path}. Run again.")
            ledger = Ledger(source, survey, path, output, replace(record, output=format))
            ledger.open(earlier)
            self._introduce(source, survey, output.num_rows, describe_place(path))
            if is_table:
                self._note(f"  until the job ends, its rows are in {output.path.name}")
            if warning := temporary_warning(path):
                logger.warning("warning: %s", warning)
            if ledger.needs_model(self.settings.context):
                pinned = self.settings.replace(revision=model.commit or self.settings.revision)
                with open_llm(pinned) as llm:
                    model.check_unchanged()
                    self.defaults.check_model(llm)
                    status = llm.status()
                    ledger.drop_stale(min(status.context, status.kv_tokens))
                    resumed = output.num_rows
                    try:
                        self._fill(llm, ledger.missing_rows(), output, survey.num_rows)
                    except BaseException:
                        self._note("stopped; run again to go on")
                        raise
            else:
                ledger.drop_stale(context=0)
                resumed = output.num_rows
                _write_errors(ledger.missing_rows() if resumed < survey.num_rows else (), output)
            ledger.close()
        return self._conclude(path, describe_place(path), output, resumed)

    def _run_to_pipe(self, in_path: Path, path: Path, open_llm: OpenModel) -> BatchResult:
        format = choose_format(path, self.output_format)
        place = "stdout" if path in STDOUT else str(path)
        with open_input(in_path, self.reading) as source:
            survey = Survey(source, self.defaults)
            with open_pipe(path, format, source) as output:
                self._introduce(source, survey, 0, f"{place}, so this job cannot be resumed")
                if any(row.error is None for row in survey.rows()):
                    with open_llm(self.settings) as llm:
                        self.defaults.check_model(llm)
                        self._fill(llm, survey.rows(), output, survey.num_rows)
                else:
                    _write_errors(survey.rows(), output)
        return self._conclude(path, place, output, resumed=0)

    def _describe(
        self, source: InputFile, earlier: Record | None
    ) -> tuple[Model, Record, Record | None]:
        """The model, this run's record, and the earlier one in today's terms."""
        revision = self.settings.revision
        if earlier and earlier.version == 1:
            earlier = migration.with_commit(earlier, self.model_name)
        if earlier and (earlier.job.get("model"), earlier.revision) == (self.model_name, revision):
            revision = earlier.job.get("commit", revision)
        model = self.loaded or Model.find(self.model_name, self.settings, revision)
        job = describe_job(source, model, self.settings, self.defaults)
        if earlier is None:
            return model, Record(job, revision=self.settings.revision), None
        if earlier.version == 1:
            earlier = migration.migrate(earlier, job, source, self.model_name, self.settings)
        return model, replace(earlier, job=job), earlier

    def _introduce(self, source: InputFile, survey: Survey, num_done: int, place: str) -> None:
        for line in describe_input(source, survey, num_done):
            self._note(line)
        self._note(f"output: {place}")
        if survey.ignored:
            logger.warning("warning: These fields are ignored: %s.", ", ".join(survey.ignored))

    def _fill(self, llm: Coordinator, rows: Iterable[Row], output: Tally, total: int) -> None:
        answers = answer_rows(llm, rows, self.defaults)
        with show_progress(output, total, self.is_quiet) as advance, contextlib.closing(answers):
            for row, answer in answers:
                output.write(row, answer)
                advance()

    def _conclude(self, path: Path, place: str, output: Tally, resumed: int) -> BatchResult:
        total, errors = output.num_rows, output.num_errors
        self._note(
            f"done: {total:,} rows ({total - resumed:,} new, {errors:,} with errors) in {place}"
        )
        if errors and (errors < total or self.loaded):  # the command ends with it otherwise
            self._note(f"the commonest error: {output.commonest_error}")
        return BatchResult(path, total, errors, resumed, output.commonest_error)

    def _note(self, line: str) -> None:
        if not self.is_quiet:
            note(line)


def _write_errors(rows: Iterable[Row], output: Tally) -> None:
    for row in rows:
        output.write(row, {"error": row.error})
