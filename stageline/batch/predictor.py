"""Ray Data: each actor of `map_batches` owns one pipeline."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from coordinator.coordinator import Coordinator
from coordinator.sampling import Sampling
from stageline.batch.answers import Answer, answer_rows
from stageline.batch.defaults import Defaults, refuse_likely_data
from stageline.batch.input.columns import Columns, find_column
from stageline.batch.input.rows import KNOWN_FIELDS, PROMPT_FIELDS, Row, field_name
from stageline.batch.input.table_values import plain_value
from stages.errors import StagelineError

_COLUMN_TYPES = {
    "text": "string",
    "finish_reason": "string",
    "prompt_tokens": "int64",
    "completion_tokens": "int64",
    "error": "string",
}


class Predictor:
    """Answers each row of a batch, and adds the answer's columns to the batch's own.

        ds.map_batches(Predictor, fn_constructor_kwargs={"model": ..., "stages": 2}, ...)

    Columns mean what a batch file's fields do, and `prompt_column` names another for the prompts.
    `prefix` goes before the new columns' names. The other keywords are those of `run_batch` and
    of `Settings`. Every column is kept, so `keep` only says which are data and no settings.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        sampling: Sampling | None = None,
        *,
        raw: bool = False,
        chat: bool | None = None,
        system: str | None = None,
        template: str | None = None,
        keep: str | Iterable[str] = (),
        prompt_column: str | None = None,
        prefix: str = "",
        **settings: Any,
    ) -> None:
        self._defaults = Defaults.checked(sampling, chat, system, raw)
        if template is not None and prompt_column is not None:
            raise StagelineError("template and prompt_column both give the prompt. Keep one.")
        self._columns = Columns(template, keep)
        self._prompt_column, self._prefix = prompt_column, prefix
        self.llm = Coordinator(model, **settings)
        try:
            self._defaults.check_model(self.llm)
        except BaseException:
            self.close()
            raise

    def __call__(self, batch: Any) -> Any:
        """Takes a dict of arrays, an Arrow table or a pandas frame, and returns the same kind."""
        is_arrow = hasattr(batch, "column_names")
        names = self._columns_to_read(list(batch.column_names if is_arrow else batch.keys()))
        columns = [batch[c].to_pylist() if is_arrow else batch[c] for c in names.values()]
        rows = [self._row(i, dict(zip(names, values))) for i, values in enumerate(zip(*columns))]
        by_row = {row.line: answer for row, answer in answer_rows(self.llm, rows, self._defaults)}
        added = self._new_columns([by_row[row.line] for row in rows])
        if isinstance(batch, Mapping):
            return {**batch, **added}
        if is_arrow:
            for name, column in added.items():
                batch = batch.append_column(name, column)
            return batch
        import pandas as pd

        return batch.assign(**{n: pd.arrays.ArrowExtensionArray(c) for n, c in added.items()})

    def close(self) -> None:
        """Release the stages. They also end with the actor."""
        self.llm.close()

    def _row(self, number: int, values: dict[str, Any]) -> Row:
        try:
            cells = {name: plain_value(name, value) for name, value in values.items()}
        except StagelineError as error:
            return Row(number, error=str(error))
        fields = {name: value for name, value in cells.items() if value is not None}
        row = self._columns.apply(Row(number, fields=fields, cells=cells))
        refuse_likely_data(row)
        return row

    def _columns_to_read(self, columns: list[str]) -> dict[str, str]:
        """From a field's name to its column."""
        for name in self._column_types():
            if self._prefix + name in columns:
                raise StagelineError(
                    f"The data already has a column {self._prefix + name!r}. Give Predictor a "
                    "prefix for its own columns, such as prefix='reply_'."
                )
        names: dict[str, str] = {}
        for name in (*self._columns.in_template, *self._columns.keep):
            if find_column([*map(str, columns)], name) is None:
                raise StagelineError(f"The data has no column {name!r}, only {columns!r:.200}.")
        if wanted := self._columns.in_template:
            return {name: str(find_column([*map(str, columns)], name)) for name in wanted}
        for column in columns:
            name = "" if self._columns.is_data(str(column)) else field_name(str(column))
            if self._prompt_column is not None and name in PROMPT_FIELDS:
                name = ""
            if column == self._prompt_column:
                name = "prompt"
            if name in KNOWN_FIELDS - {"id"} and names.setdefault(name, column) != column:
                raise StagelineError(
                    f"The columns {names[name]!r} and {column!r} both mean {name!r}. Rename one."
                )
        if not PROMPT_FIELDS.intersection(names):
            raise StagelineError(
                f"The data has no column {self._prompt_column or 'prompt'!r}, only "
                f"{columns!r:.200}. Name the one with the prompts in prompt_column, or give "
                "a template."
            )
        return names

    def _column_types(self) -> dict[str, Any]:
        """Types are stated, so that a batch with no error has the same schema as any other."""
        import pyarrow as pa

        types: dict[str, Any] = dict(_COLUMN_TYPES)
        wants_logprobs = self._defaults.sampling.wants_logprobs
        if wants_logprobs or self.llm.tokenizer is None:
            types["token_ids"] = pa.list_(pa.int64())
        if wants_logprobs:
            types["logprobs"] = pa.list_(pa.float64())
        return types

    def _new_columns(self, answers: list[Answer]) -> dict[str, Any]:
        import pyarrow as pa

        return {
            self._prefix + name: pa.array([answer.get(name) for answer in answers], kind)
            for name, kind in self._column_types().items()
        }
