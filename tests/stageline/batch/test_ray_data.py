"""Predictor, alone and as the actors of a Ray Dataset."""

import logging
import os

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stageline import Coordinator, Predictor, Sampling
from stageline.batch.input.table_values import plain_value
from tests.support.batches import asked
from tests.support.checks import refused, wait_until

SAMPLING = Sampling(max_tokens=6, temperature=1, seed=99, ignore_eos=True)
HELLO = asked("Hello")


@pytest.fixture(scope="module")
def predictor(model):
    predictor = Predictor(model, SAMPLING)
    yield predictor
    predictor.close()


@pytest.mark.parametrize(
    ("settings", "batch_format"),
    [
        ({"runtime": "inline"}, "numpy"),
        pytest.param({"stages": 2}, "pyarrow", marks=pytest.mark.long),
    ],
    ids=["inline", "two stages each"],
)
def test_two_replicas_give_the_rows_of_one_coordinator(
    shared_ray, model, tmp_path, settings, batch_format
):
    rows = [{"key": i, "prompt": f"ok {i}", "seed": i, "note": f"n{i}"} for i in range(24)]
    rows[5]["prompt"] = "x" * 2000
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")

    class Logging(Predictor):
        def __init__(self, **options):
            handler = logging.FileHandler(tmp_path / "log")
            handler.setLevel(logging.WARNING)
            logging.getLogger("stageline").addHandler(handler)
            (tmp_path / f"{os.getpid()}.pid").touch()
            super().__init__(**options)

    source = shared_ray.data.read_parquet(str(tmp_path / "in.parquet"))
    source.repartition(6).materialize().map_batches(
        Logging,
        fn_constructor_kwargs={"model": model, "sampling": SAMPLING, "threads": 1, **settings},
        compute=shared_ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
        batch_size=4,
        batch_format=batch_format,
        num_cpus=0,
    ).write_parquet(str(tmp_path / "out"))
    groups = shared_ray.util.placement_group_table
    wait_until(lambda: all(group["state"] == "REMOVED" for group in groups().values()), 60)
    wait_until(lambda: not any(psutil.pid_exists(int(p.stem)) for p in tmp_path.glob("*.pid")), 60)
    assert "died" not in (tmp_path / "log").read_text()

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


@pytest.mark.parametrize("column", ["messages", "conversation"])
def test_the_prompts_may_be_conversations_and_the_template_takes_variables(model, column):
    template = "{{ word }}{{ messages[0].content }}"
    options = {"chat_template": template, "chat_template_kwargs": {"word": "ok"}}
    own = Predictor(model, SAMPLING, prompt_column=column, **options)
    expected = own.llm.chat(HELLO, SAMPLING, word="ok").text
    assert expected != own.llm.chat(HELLO, SAMPLING).text
    table = pa.table({column: [HELLO]})
    for batch in (table, table.to_pandas(), {column: table[column].to_numpy()}):
        assert pa.array(own(batch)["text"]).to_pylist() == [expected]
    own.close()


def test_no_part_of_an_answer_is_dropped(model, predictor):
    sampling = SAMPLING.replace(top_logprobs=2, echo=True)
    done, own = predictor.llm.chat(HELLO, sampling), Predictor(model, sampling)
    (row,) = own(pa.table({"prompt": ["Hello"]})).to_pylist()
    own.close()
    by_column = {"prompt": ["Hello", "x" * 2000], "top_logprobs": [2, 2], "echo": [True, True]}
    same, bad = predictor(pa.table(by_column)).to_pylist()
    assert same["reply_top_logprobs"] == row["top_logprobs"] and bad["logprobs"] is None
    assert row["prompt_logprobs"] == same["prompt_logprobs"] == done.prompt_logprobs
    for name in ("top_logprobs", "prompt_top_logprobs"):
        tops = [{top["token_id"]: top["logprob"] for top in tops} for tops in row[name]]
        assert tops == getattr(done, name)

    tools = '[{"name": "f", "parameters": {"type": "object", "additionalProperties": false}}]'
    calling = {"prompt": "ok", "tools": tools, "tool_choice": "required", "max_tokens": 99}
    calling |= {"parallel_tool_calls": False, "ignore_eos": False}
    (row,) = predictor(pa.Table.from_pylist([calling])).to_pylist()
    assert row["tool_calls"] == '[{"name": "f", "arguments": {}}]'
