"""A job on a Hub model keeps the commit that it began with."""

import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.batches import read, write
from tests.support.checks import cli
from tests.support.fake_hub import COMMIT, history, make_server, serving


@pytest.fixture
def job(model, tmp_path):
    """Half done, with a commit of other weights pushed since. `job.whole` is its whole output."""
    folder = shutil.copytree(model, tmp_path / "hub" / "m")
    write(tmp_path / "in.jsonl", [{"prompt": f"ok {i}"} for i in range(4)])
    with serving(make_server(folder.parent)) as server:

        def job(out, cache, *flags):
            environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
            environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / cache / "hf")}
            environment |= {"STAGELINE_CACHE": str(tmp_path / cache / "own")}
            flags += ("--raw", "--logprobs", "--temperature", 0, "--max-tokens", 3)
            files = (tmp_path / "in.jsonl", tmp_path / out)
            return cli("batch", "org/m", *files, *flags, env=environment)

        assert job("out", "first").returncode == 0
        job.whole, job.names = read(tmp_path / "out"), [*history(server, folder)[COMMIT]]
        write(tmp_path / "out", job.whole[:2])
        tuned = {name: 2 * t for name, t in load_file(model / "model.safetensors").items()}
        save_file(tuned, folder / "model.safetensors")
        yield job


def test_a_job_goes_on_with_its_commit_in_a_new_cache_and_a_new_job_takes_the_newest(job, tmp_path):
    refusal = job("out", "second", "--revision", "main").stderr
    assert f"Pass revision='{COMMIT}'" in refusal and read(tmp_path / "out") == job.whole[:2]
    assert "(2 new, 0 with errors)" in job("out", "second").stderr
    assert read(tmp_path / "out") == job.whole
    assert job("new", "second").returncode == 0
    assert read(tmp_path / "new")[3]["logprobs"] != job.whole[3]["logprobs"]


def test_a_job_of_version_1_goes_on_with_the_commit_that_its_cache_kept_to(job, tmp_path):
    path = tmp_path / "out.resume"
    recorded = json.loads(path.read_text())["job"]
    old = {name: value for name, value in recorded.items() if name not in ("chat", "commit")}
    path.write_text(json.dumps({"version": 1, "job": old}))
    listing = tmp_path / "first/hf/hub/models--org--m/stageline-listing.json"
    listing.write_text(json.dumps({"commit": COMMIT, "files": job.names}))
    assert "(2 new, 0 with errors)" in job("out", "first").stderr
    assert read(tmp_path / "out") == job.whole
    assert json.loads(path.read_text())["job"] == recorded
