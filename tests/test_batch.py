"""Batch jobs: formats, bad rows and resuming."""

import fcntl
import hashlib
import json
import subprocess

import pytest

from stageline import Coordinator, Sampling, run_batch
from stageline.batch.identity import _identify
from stageline.batch.rows import Defaults
from tests.support import tiny
from tests.support.checks import STAGELINE, assert_idle, cli, refused, wait_until
from tests.support.stand_ins import failing_on, start_with

GREEDY = Sampling(max_tokens=4, temperature=0, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]
TABLE = 'id,prompt,max_tokens\na,"ok, é\nok",2\nb,the,\n'


@pytest.fixture(scope="module")
def llm(model):
    with Coordinator(model, max_running=4) as llm:
        yield llm


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["line"])


def test_bad_rows_become_errors_and_a_torn_output_is_resumed(llm, paths):
    source, out = paths
    lines = [json.dumps({"id": i, "prompt": f"ok {i}"}) for i in range(50)]
    lines[3], lines[30] = '{"id": 3, "pro', json.dumps({"id": 30, "prompt": "x" * 2000})
    source.write_text("\n".join(lines))
    run_batch(llm, source, out, GREEDY)
    whole, written = read(out), out.read_bytes().splitlines(keepends=True)
    assert whole[3]["error"].startswith("Line 4: The row is not valid JSON")
    assert whole[30]["error"].startswith("Line 31: The prompt has 2001 tokens")
    assert whole[49]["text"] == llm.generate("ok 49", GREEDY).text

    out.write_bytes(b"".join(written[:20]) + written[20][:15])
    before = llm.status().generated_tokens
    result = run_batch(llm, source, out, GREEDY)
    assert (result.rows, result.errors, result.resumed, read(out)) == (50, 2, 20, whole)
    assert llm.status().generated_tokens - before == 4 * 29
    assert_idle(llm)


@pytest.mark.parametrize(
    "data",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-16"),
        'Survey\n\nID;Prompt;Max Tokens\n;;\na;"ok, é\nok";2\n\nb;the;'.encode("utf-8-sig"),
    ],
)
def test_csv_as_people_save_it_gives_the_same_rows(llm, tmp_path, data):
    (tmp_path / "in.csv").write_bytes(data)
    rows = read(run_batch(llm, tmp_path / "in.csv", tmp_path / "out", GREEDY).path)
    assert [(row["id"], row["text"]) for row in rows] == [
        ("a", llm.generate("ok, é\nok", GREEDY.replace(max_tokens=2)).text),
        ("b", llm.generate("the", GREEDY).text),
    ]


def test_a_quote_that_is_never_closed_loses_no_other_row(llm, tmp_path):
    (tmp_path / "in.csv").write_text('id,prompt\na,"ok\nb,the\n')
    bad, good = read(run_batch(llm, tmp_path / "in.csv", tmp_path / "out", GREEDY).path)
    assert bad["error"].startswith("Line 2: The row is not valid CSV")
    assert (good["id"], good["text"]) == ("b", llm.generate("the", GREEDY).text)


def test_every_way_to_chat_gives_the_templates_tokens(llm, paths):
    body = {"model": "any", "messages": HELLO, "n": 1, "prompt_cache_key": "k"}
    openai = [{"custom_id": "c", "body": body}, {"custom_id": "d", "body": body | {"n": 2}}]
    write(paths[0], [{"prompt": "Hello"}, {"messages": HELLO}, *openai])
    *rows, bad = read(run_batch(llm, *paths, GREEDY, chat=True).path)
    done = llm.chat(HELLO, GREEDY)
    assert [(row["id"], row["text"], row["prompt_tokens"]) for row in rows] == [
        (name, done.text, done.prompt_tokens) for name in (1, 2, "c")
    ]
    assert (bad["id"], bad["error"]) == ("d", "Line 4: n=2 is not supported. Leave it out.")


def test_output_is_never_overwritten_or_mixed(llm, paths, variant_folder):
    source, out = paths
    write(source, [{"prompt": "ok"}])
    run_batch(llm, *paths, GREEDY)
    before = out.read_bytes()
    with refused("another job", "max_tokens was 4"):
        run_batch(llm, *paths, GREEDY.replace(max_tokens=5))
    with Coordinator(variant_folder("llama")) as other, refused("its model was"):
        run_batch(other, *paths, GREEDY)
    with out.open() as held, refused("Another job is writing"):
        fcntl.flock(held, fcntl.LOCK_EX)
        run_batch(llm, *paths, GREEDY)
    write(source, [{"prompt": "the"}])
    with refused("its input was"):
        run_batch(llm, *paths, GREEDY)
    out.with_name("out.jsonl.resume").write_text('{"version": 2}')
    with refused("version 2"):
        run_batch(llm, *paths, GREEDY)
    out.with_name("out.jsonl.resume").unlink()
    with refused("already exists"):
        run_batch(llm, *paths, GREEDY)
    assert out.read_bytes() == before


def test_a_failed_step_is_blamed_only_on_the_row_that_fails_alone(model, paths):
    write(paths[0], [{"prompt": [*tiny.token_ids(3, i), 300 + i]} for i in range(8)])
    with start_with(failing_on(305, 0), model) as llm:
        rows = read(run_batch(llm, *paths, GREEDY.replace(max_tokens=1)).path)
    assert [row["id"] for row in rows if "text" in row] == [1, 2, 3, 4, 5, 7, 8]
    assert "poisoned" in rows[5]["error"]


def test_a_dead_pipeline_ends_the_job_with_no_error_rows(model, paths):
    write(paths[0], [{"prompt": "ok"}] * 3)
    llm = Coordinator(model)
    llm.close()
    with refused("closed"):
        run_batch(llm, *paths, GREEDY)
    assert paths[1].read_text() == ""


def test_a_job_killed_outright_goes_on_where_it_was(model, llm, paths):
    source, out = paths
    write(source, [{"id": i, "prompt": f"ok {i}"} for i in range(600)])
    arguments = ["batch", model, source, out, "--max-running", 2, "--temperature", 0]
    arguments += ["--max-tokens", 40, "--ignore-eos"]
    with subprocess.Popen([*STAGELINE, *map(str, arguments)]) as job:
        wait_until(lambda: out.exists() and out.stat().st_size > 1000, timeout_s=60)
        job.kill()
    kept = out.read_bytes().rpartition(b"\n")[0]
    assert cli(*arguments).returncode == 0 and out.read_bytes().startswith(kept)
    assert [row["id"] for row in read(out)] == list(range(600))
    assert read(out)[-1]["text"] == llm.generate("ok 599", GREEDY.replace(max_tokens=40)).text


def test_a_row_past_the_limit_is_an_error_and_the_next_is_answered(llm, paths):
    source, out = paths
    write(source, [{"prompt": "ok"}, {"prompt": "x" * (1 << 24)}, {"prompt": "ok"}])
    run_batch(llm, source, out, GREEDY)
    first, long, last = read(out)
    assert "16,777,216" in long["error"] and first["text"] == last["text"]


def test_the_command_reads_a_config_and_says_where_the_output_is(model, llm, tmp_path):
    (tmp_path / "in.txt").write_text("ok\n\nthe\n")
    (tmp_path / "c.yaml").write_text("context: 64\nruntime: ray\nlayers: [2, 5]\n")
    flags = ("--config", "c.yaml", "--runtime", "inline", "--max-tokens", 4, "--temperature", 0)
    result = cli("batch", model, tmp_path / "in.txt", "out", "--ignore-eos", *flags, cwd=tmp_path)
    for fragment in (f":{tmp_path.resolve()}/out", "2 stages (inline), context 64", "temporary"):
        assert fragment in result.stderr
    assert [(row["line"], row["text"]) for row in read(tmp_path / "out")] == [
        (1, llm.generate("ok", GREEDY).text),
        (3, llm.generate("the", GREEDY).text),
    ]


def test_an_output_from_before_sampling_gained_fields_is_resumed(llm, paths):
    source, out = paths
    write(source, [{"prompt": "ok"}, {"prompt": "the"}])
    job = {
        "input": f"sha256:{hashlib.sha256(source.read_bytes()).hexdigest()}",
        "format": "jsonl",
        "encoding": "utf-8",
        "model": _identify(llm.status().model),
        "max_tokens": 4,
        "temperature": 0.0,
        "ignore_eos": True,
    }
    out.with_name("out.jsonl.resume").write_text(json.dumps({"version": 1, "job": job}))
    old = {"id": 1, "line": 1, "text": "old", "finish_reason": "length"}
    write(out, [old | {"prompt_tokens": 2, "completion_tokens": 4}])
    assert run_batch(llm, *paths, GREEDY).resumed == 1
    assert [row["text"] for row in read(out)] == ["old", llm.generate("the", GREEDY).text]
    with refused("another job", "logit_bias"):
        run_batch(llm, *paths, GREEDY.replace(logit_bias={9: 1}))


def test_rows_take_schemas_and_tools_and_refuse_images(llm, paths):
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": [2]}}}
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    calling = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    rows = [
        {"prompt": "ok"},
        {"prompt": "ok", "json_schema": {"const": "own"}},
        {"body": {"messages": HELLO, "response_format": wanted}},
        {"body": {"messages": HELLO, "response_format": {"type": "text"}, **calling}},
        {"messages": image},
        {"prompt": "ok", "json_schema": {"type": "strung"}},
    ]
    write(paths[0], rows)
    sampling = Sampling(max_tokens=99, seed=0, json_schema={"const": True})
    *texts, call, picture, bad = read(run_batch(llm, *paths, sampling).path)
    assert [json.loads(row["text"]) for row in texts] == [True, "own", [2]]
    assert call["tool_calls"] == [{"name": "f", "arguments": {"a": 1}}]
    assert "image input" in picture["error"] and "strung" in bad["error"]
    assert run_batch(llm, *paths, sampling).resumed == len(rows)
    with refused("strung"):
        run_batch(
            llm, paths[0], paths[1].with_name("other"), Sampling(json_schema={"type": "strung"})
        )


def test_cells_of_a_spreadsheet_may_hold_a_bare_format_and_upper_case_truth(model):
    defaults = Defaults.checked(None, chat=True, system=None)
    assert defaults.sampling_for({"response_format": "json_object "}).json_object
    with Coordinator(model) as llm:
        cells = {"prompt": "Hi", "tools": '[{"name": "f"}]', "parallel_tool_calls": "FALSE"}
        assert not defaults.prompt(llm, cells).turn.tools.is_parallel
