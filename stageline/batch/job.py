"""A batch job: check the input, claim the output, and answer the rows that it lacks."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from coordinator.coordinator import Coordinator
from coordinator.sampling import Sampling
from coordinator.settings import Settings
from stageline.batch.answers import answer_rows
from stageline.batch.defaults import Defaults
from stageline.batch.input.columns import Columns
from stageline.batch.input.input_file import InputFile, Reading, open_input
from stageline.batch.input.survey import Survey
from stageline.batch.output import migration
from stageline.batch.output.identity import Model, describe_job
from stageline.batch.output.output_file import OutputFile, open_output
from stageline.batch.output.record import Record
from stageline.batch.output.resuming import Ledger, checked_output, earlier_record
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
    format: str | None = None,
    encoding: str | None = None,
    quiet: bool = False,
) -> BatchResult:
    """Write one JSON line to `out_path` for each row of `in_path` that has no reply there yet.

    A row's own fields win over `sampling`. A text prompt is a user's message if the model has a
    chat template: `raw` skips that, and `chat` or `system` insist on it. `template` makes the
    prompt of a row's columns, as in "{title}: {body}", and the columns in `keep` go into the
    output. `format` (jsonl, csv or text) comes from the input's name unless it is given.
    """
    if not isinstance(llm, Coordinator):
        raise StagelineError(f"Expected a Coordinator, not {llm!r:.80}; make one of the model.")
    reading = Reading(Columns(template, keep), format, encoding)
    defaults, status = Defaults.checked(sampling, chat, system, raw), llm.status()
    loaded = Model(status.model, status.revision, llm._started.source)
    job = BatchJob(status.model, llm.settings, reading, defaults, quiet, loaded)
    return job.run(in_path, out_path, lambda _: contextlib.nullcontext(llm))


@dataclass(frozen=True)
class BatchJob:
    model_name: str
    settings: Settings
    reading: Reading
    defaults: Defaults
    is_quiet: bool = False
    loaded: Model | None = None  # if it is, the job cannot choose its commit

    def run(
        self, in_path: str | os.PathLike[str], out_path: str | os.PathLike[str], open_llm: OpenModel
    ) -> BatchResult:
        """The model is opened only if both files are in order and some row needs it."""
        in_path = Path(os.path.expanduser(in_path))
        path = checked_output(Path(os.path.expanduser(out_path)), in_path)
        earlier, job = earlier_record(path), self
        if earlier and earlier.first_version == 1:
            reading, defaults = migration.as_begun(earlier, self.reading, self.defaults)
            job = replace(self, reading=reading, defaults=defaults)
        with open_input(in_path, job.reading) as source:
            return job._run(source, path, earlier, open_llm)

    def _run(
        self, source: InputFile, path: Path, stored: Record | None, open_llm: OpenModel
    ) -> BatchResult:
        survey = Survey(source, self.defaults)
        model, record, earlier = self._describe(source, stored)
        with open_output(path) as output:
            if earlier_record(path) != stored:
                raise StagelineError(f"Another job has just written {path}. Run again.")
            ledger = Ledger(source, survey, output, record)
            ledger.open(earlier)
            self._introduce(source, survey, output)
            if ledger.needs_model(self.settings.context):
                pinned = self.settings.replace(revision=model.commit or self.settings.revision)
                with open_llm(pinned) as llm:
                    model.check_unchanged()
                    resumed = self._fill(llm, ledger, output, survey.num_rows)
            else:
                ledger.drop_stale(context=0)
                resumed = output.num_rows
                for row in ledger.missing_rows() if resumed < survey.num_rows else ():
                    output.write(row, {"error": row.error})
            ledger.close()
        total, errors = output.num_rows, output.num_errors
        self._note(
            f"done: {total:,} rows ({total - resumed:,} new, {errors:,} with errors) "
            f"in {describe_place(path)}"
        )
        if errors and (errors < total or self.loaded):  # the command ends with it otherwise
            self._note(f"the commonest error: {output.commonest_error}")
        return BatchResult(path, total, errors, resumed, output.commonest_error)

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
            earlier = migration.migrate(earlier, job, source.path, self.model_name, self.settings)
        return model, replace(earlier, job=job), earlier

    def _introduce(self, source: InputFile, survey: Survey, output: OutputFile) -> None:
        for line in describe_input(source, survey, output.num_rows):
            self._note(line)
        self._note(f"output: {describe_place(output.path)}")
        if survey.ignored:
            logger.warning("warning: These fields are ignored: %s.", ", ".join(survey.ignored))
        if warning := temporary_warning(output.path):
            logger.warning("warning: %s", warning)

    def _fill(self, llm: Coordinator, ledger: Ledger, output: OutputFile, total: int) -> int:
        """Returns how many replies of earlier runs were kept."""
        self.defaults.check_model(llm)
        status = llm.status()
        ledger.drop_stale(min(status.context, status.kv_tokens))
        resumed = output.num_rows
        answers = answer_rows(llm, ledger.missing_rows(), self.defaults)
        try:
            with (
                show_progress(output, total, self.is_quiet) as advance,
                contextlib.closing(answers),
            ):
                for row, answer in answers:
                    output.write(row, answer)
                    advance()
        except BaseException:
            self._note("stopped; run again to go on")
            raise
        return resumed

    def _note(self, line: str) -> None:
        if not self.is_quiet:
            note(line)
