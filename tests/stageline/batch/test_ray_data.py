"""Predictor, alone and as the actors of a Ray Dataset."""

import numpy as np
import pytest

from stageline import Coordinator, Predictor, Sampling
from stageline.batch.input.table_values import plain_value
from tests.support.batches import asked
from tests.support.checks import refused, wait_until

pa = pytest.importorskip("pyarrow", reason="needs Ray Data: pip install 'ray[data]'")
pq = pytest.importorskip("pyarrow.parquet")

SAMPLING = Sampling(max_tokens=6, temperature=1, seed=99, ignore_eos=True)
HELLO = asked("Hello")


@pytest.fixture(scope="module")
def predictor(model):
    predictor = Predictor(model, SAMPLING)
    yield predictor
    predictor.close()


@pytest.mark.parametrize(
    ("settings", "batch_format"),
    [({"runtime": "inline"}, "numpy"), ({"stages": 2}, "pyarrow")],
    ids=["inline", "two stages each"],
)
def test_two_replicas_give_the_rows_of_one_coordinator(
    shared_ray, model, tmp_path, settings, batch_format
):
    rows = [{"key": i, "prompt": f"ok {i}", "seed": i, "note": f"n{i}"} for i in range(24)]
    rows[5]["prompt"] = "x" * 2000
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")

    source = shared_ray.data.read_parquet(str(tmp_path / "in.parquet"))
    source.repartition(6).materialize().map_batches(
        Predictor,
        fn_constructor_kwargs={"model": model, "sampling": SAMPLING, "threads": 1, **settings},
        compute=shared_ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
        batch_size=4,
        batch_format=batch_format,
        num_cpus=0,
    ).write_parquet(str(tmp_path / "out"))
    groups = shared_ray.util.placement_group_table
    wait_until(lambda: all(group["state"] == "REMOVED" for group in groups().values()), 60)

    written = pq.read_table(tmp_path / "out").sort_by("key").to_pylist()
    assert [{name: row[name] for name in rows[0]} for row in written] == rows
    assert written[5]["text"] is None
    assert "Shorten the prompt" in written.pop(5)["error"]
    with Coordinator(model) as llm:
        for row in written:
            done = llm.chat(asked(row["prompt"]), SAMPLING.replace(seed=row["seed"]))
            assert (row["text"], row["completion_tokens"], row["error"]) == (done.text, 6, None)


@pytest.mark.parametrize("kind", ["numpy", "pyarrow", "pandas"])
def test_every_kind_of_batch_may_have_gaps(predictor, kind):
    table = pa.table(
        {"Prompt": ["ok", None, None], "messages": [None, HELLO, None], "max_tokens": [3, None, 1]}
    )
    batch = {
        "numpy": {name: table[name].to_numpy() for name in table.column_names},
        "pyarrow": table,
        "pandas": table.to_pandas(),
    }[kind]
    answered = predictor(batch)
    assert type(answered) is type(batch)
    first = predictor.llm.chat(asked("ok"), SAMPLING.replace(max_tokens=3))
    second = predictor.llm.chat(HELLO, SAMPLING)
    assert pa.array(answered["text"]).to_pylist() == [first.text, second.text, None]
    assert pa.array(answered["prompt_tokens"])[1].as_py() == second.prompt_tokens
    assert "prompt is empty" in pa.array(answered["error"])[2].as_py()


def test_a_batch_with_no_errors_has_the_same_schema_as_any_other(predictor):
    good, bad = (predictor(pa.table({"prompt": [text]})) for text in ("ok", "x" * 2000))
    assert good.schema == bad.schema


def test_columns_are_never_overwritten_and_can_be_named(model, predictor):
    with refused("already has a column 'text'", "prefix"):
        predictor({"prompt": ["ok"], "text": ["mine"]})
    with refused("no column 'prompt'", "question", "prompt_column"):
        predictor({"question": ["ok"]})
    sampling = SAMPLING.replace(logprobs=True)
    renamed = Predictor(model, sampling, chat=True, prompt_column="text", prefix="reply_")
    answered = renamed({"text": np.array(["Hello"])})
    renamed.close()
    assert answered["text"].tolist() == ["Hello"]
    assert answered["reply_logprobs"].to_pylist() == [predictor.llm.chat(HELLO, sampling).logprobs]
    with refused("closed"):
        renamed({"text": ["Hello"]})


def test_a_template_or_keep_makes_a_column_data(model, predictor):
    table = pa.table({"prompt": ["Rome"], "Temperature": [21.5]})
    with refused("21.5", "likely data"):
        predictor(table)
    for options, prompt in [
        ({"keep": "temperature"}, "Rome"),
        ({"template": "{prompt}: {temperature}"}, "Rome: 21.5"),
    ]:
        own = Predictor(model, SAMPLING, raw=True, **options)
        assert own(table)["text"].to_pylist() == [own.llm.generate(prompt, SAMPLING).text]
        own.close()


def test_a_null_that_a_schema_means_is_told_from_a_gap_in_the_table(model):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    schemas = [
        {"const": None},
        {"type": "boolean"},
        {"enum": ["a"]},
        {"type": "object", "properties": {"a": optional}},
        {"type": "object", "properties": {"default": {"const": None}}},
    ]
    column = pa.array(schemas)
    assert [plain_value("json_schema", value) for value in column.to_pylist()] == schemas
    with refused("null const", "JSON text"):
        plain_value("json_schema", {"type": ["string", "null"], "const": None})
    own = Predictor(model, Sampling(max_tokens=20, temperature=0))
    answered = own(pa.table({"prompt": ["ok"], "json_schema": column[:1]}))
    own.close()
    assert answered["text"].to_pylist() == ["null"]
