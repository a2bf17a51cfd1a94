"""Two models are never mixed: weights are known by all of their bytes."""

import os
import shutil
import signal
from dataclasses import replace

import pytest
import xxhash

from coordinator.deployment import drain
from coordinator.deployment.deployment import Move
from coordinator.deployment.preview import preview_plans
from coordinator.settings import Settings
from stageline import Coordinator
from stages.checkpoints.formats import open_model
from stages.checkpoints.storage import digests, model_files
from stages.checkpoints.storage.digests import Stamp, file_digest
from stages.checkpoints.storage.stage_files import StageFiles
from stages.stage import Stage
from tests.support.checks import bits, greedy, refused, wait_until
from tests.support.nodes import (
    assert_same_values,
    change_one_weight,
    load_on_node,
    share,
    values_of,
)
from tests.support.stand_ins import start_with
from tests.support.tiny import token_ids

PROMPT = token_ids(40)


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "m")


@pytest.fixture
def reads(monkeypatch):
    """The blocks that get hashed, which are small here."""
    blocks, hash_block = [], digests._hash_block

    def counted(*args):
        blocks.append(args[-1])
        return hash_block(*args)

    for module in (digests, model_files):
        monkeypatch.setattr(module, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(digests, "_READ_BYTES", 3_000)
    monkeypatch.setattr(digests, "_hash_block", counted)
    return blocks


def test_a_digest_is_the_hash_of_its_blocks_hashes(tmp_path):
    """Users' files hold digests, so the way of making one is fixed."""
    (tmp_path / "f").write_bytes(data := bytes(range(256)) * (1 << 18) + b"tail")
    blocks = f"{xxhash.xxh3_128_hexdigest(data[:-4])} {xxhash.xxh3_128_hexdigest(b'tail')}"
    assert file_digest(tmp_path / "f") == f"xxh3:{xxhash.xxh3_128_hexdigest(blocks.encode())}"


def test_every_byte_counts_whatever_the_files_times_say(tmp_path, reads):
    path, found = tmp_path / "f", set()
    places = (0, 2_999, 3_000, 9_999, 10_000, 24_999)
    for at in places:
        path.write_bytes(bytes(at) + b"x" + bytes(24_999 - at))
        os.utime(path, (0, 0))
        found.add(file_digest(path))
    assert len(found) == len(places)


def test_two_writes_in_one_tick_of_a_coarse_clock_are_told_apart(tmp_path, monkeypatch):
    now_ns, real = [100_300_000_000], Stamp.of

    def write(text):
        (tmp_path / "f").write_text(text)
        whole_ns = now_ns[0] // 10**9 * 10**9
        stamp = real(tmp_path / "f")._replace(modified_ns=whole_ns, changed_ns=whole_ns)
        monkeypatch.setattr(Stamp, "of", lambda file: stamp)

    class Clock:
        def time_ns():
            return now_ns[0]

        def sleep(seconds):
            now_ns[0] += int(seconds * 1e9)

    monkeypatch.setattr(digests, "time", Clock)
    write("one")
    first = file_digest(tmp_path / "f")
    write("two")
    assert file_digest(tmp_path / "f") != first


def test_a_second_start_and_a_plan_hash_nothing(folder, reads):
    preview_plans(str(folder), Settings())
    assert reads == []
    Coordinator(folder).close()
    assert sorted(reads) == [*Stamp.of(folder / "model.safetensors").blocks]
    reads.clear()
    Coordinator(folder).close()
    assert reads == []


@pytest.mark.parametrize("content", ["", "[]", '{"stamp": 1, "blocks": 2}', None])
def test_a_cache_that_is_damaged_or_cannot_be_written_only_costs_time(
    folder, tmp_path, monkeypatch, content
):
    monkeypatch.setenv("STAGELINE_CACHE", str(cache := tmp_path / "cache"))
    expected = file_digest(folder / "model.safetensors")
    if content is None:
        shutil.rmtree(cache)
        cache.touch()  # root could write to a read-only folder
    else:
        next(cache.glob("digests-v1/*")).write_text(content)
    assert file_digest(folder / "model.safetensors") == expected
    Coordinator(folder).close()


def test_a_prefix_is_of_the_bytes_that_were_loaded(model, folder, tmp_path):
    with Coordinator(folder) as llm:
        change_one_weight(folder)
        llm.save_prefix(PROMPT, tmp_path / "p")
    with Coordinator(folder) as llm, refused("another model"):
        llm.load_prefix(tmp_path / "p")
    with Coordinator(model) as llm:
        llm.load_prefix(tmp_path / "p")
        assert llm.generate(PROMPT, greedy(1)).cached_tokens > 0


def test_a_file_that_changes_during_a_start_ends_it(folder):
    class Overtaken(Stage):
        def __init__(self, config, *args):
            super().__init__(config, *args)
            change_one_weight(folder)

    with refused(folder / "model.safetensors", "changed while it was being read"):
        start_with(Overtaken, folder)


def on_node_with(copy, folder):
    """The checkpoint and files of a node that has `copy` at the coordinator's path."""
    checkpoint, (file,) = share(folder)
    own = str(copy / "model.safetensors")
    return checkpoint.moved({file.path: own}), [replace(file, path=own)], [file]


def test_a_nodes_own_copy_is_used_only_if_it_has_the_same_bytes(model, folder):
    expected = values_of(open_model(str(model)).checkpoint)
    values, sent_bytes = load_on_node(*on_node_with(folder, model))
    assert_same_values(values, expected)
    assert sent_bytes == 0
    change_one_weight(folder)
    changed = (folder / "model.safetensors").read_bytes()
    assert_same_values(load_on_node(*on_node_with(folder, model))[0], expected)
    assert (folder / "model.safetensors").read_bytes() == changed


def test_a_node_hashes_only_the_part_of_its_copy_that_it_loads(model, folder, reads):
    checkpoint, files, _ = on_node_with(folder, shutil.copytree(model, folder.parent / "head"))
    reads.clear()
    node = StageFiles(checkpoint, range(2, 3), files)
    assert node.missing == [] and 0 < len(reads) < len(files[0].hashes) / 4
    change_one_weight(folder, "2.v")
    with refused("changed while it was being read"):
        node.check_unchanged()
    assert StageFiles(checkpoint, range(2, 3), files).differing == [files[0].path]


def test_a_move_is_refused_while_the_file_is_changed_and_requests_go_on(folder, monkeypatch):
    with Coordinator(folder) as llm:
        expected, plan = bits(llm.generate(PROMPT, greedy(5))), llm._runner.deployment.plan
        monkeypatch.setattr(drain, "plan_move", lambda *args: Move(plan, plan))
        change_one_weight(folder)
        with refused(folder / "model.safetensors", "has changed"):
            llm.drain("local")
        assert bits(llm.generate(PROMPT, greedy(5))) == expected
        assert llm.status().epoch == 0


def kill_first_stage(llm):
    epoch = llm.status().epoch
    os.kill(llm.status().stages[0].pid, signal.SIGKILL)
    wait_until(lambda: llm.status().epoch > epoch, 60)


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("how", ["in place", "replaced"])
def test_a_stage_reloads_the_same_bytes_or_the_pipeline_stops(model, tmp_path, how):
    folder = shutil.copytree(model, tmp_path / "m")
    weights = folder / "model.safetensors"
    with weights.open("r+b") as file:  # so that no node's cache has these weights
        file.seek(-4, os.SEEK_END)
        file.write(bytes([len(how), 0, 0, 63]))
    with Coordinator(folder, stages=2) as llm:
        expected = bits(llm.generate(PROMPT, greedy(5)))
        other = shutil.copytree(folder, tmp_path / "other")
        if how == "replaced":  # first by an equal file
            os.replace(shutil.copy(weights, tmp_path / "equal"), weights)
            kill_first_stage(llm)
            assert bits(llm.generate(PROMPT, greedy(5))) == expected
            change_one_weight(other)
            os.replace(other / weights.name, weights)
        else:
            change_one_weight(folder)
        assert bits(llm.generate(PROMPT, greedy(5))) == expected
        kill_first_stage(llm)
        with refused(weights, "has changed", "Start again"):
            llm.generate(PROMPT, greedy(5))
        assert "delete" not in llm.status().error.lower()
