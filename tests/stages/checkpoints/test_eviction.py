"""The limit on a node's weight cache."""

import errno
import fcntl
import gc
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from stageline import Settings
from stages.checkpoints.formats import open_model
from stages.checkpoints.storage import claims, eviction, range_cache
from stages.checkpoints.storage.claims import Claim, claimed_keys
from stages.checkpoints.storage.eviction import SIZE_VARIABLE, cached_files, limit_bytes, make_room
from stages.checkpoints.storage.stage_files import StageFiles
from tests.support.checks import STORED, refused
from tests.support.fake_hub import hub_in_process
from tests.support.nodes import assert_same_values, cache_file, send, share, values_of

pytestmark = pytest.mark.quick

MODEL, KIB = STORED / "model", 1 << 10
A, B, C = (letter * 32 for letter in "abc")
CLAIMER = f"""
from stages.checkpoints.storage.claims import Claim
(claim := Claim()).add([{A!r}])
input("claimed\\n")
"""


@pytest.fixture(autouse=True)
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(SIZE_VARIABLE, "0")
    return tmp_path / "cache" / "weights-v1"


def fill(*keys):
    """From the oldest, 64 KiB each."""
    for used_s, key in enumerate(keys):
        cache_file(key, used_s=used_s)


def kept():
    return sorted(file.key for file in cached_files())


def test_the_least_recently_used_make_way_and_holes_count_for_nothing(monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, "224KiB")
    fill(B, A, C)
    make_room(Claim(), 0)
    assert kept() == [A, B, C]
    make_room(Claim(), 64 * KIB)
    assert kept() == [A, C]
    (claim := Claim()).add([A])
    make_room(claim, 0)
    del claim
    make_room(Claim(), 128 * KIB)
    assert kept() == [A]


def test_a_full_disk_is_a_limit_too_unless_nothing_would_help(monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, "1TiB")
    monkeypatch.setattr(eviction, "_disk_bytes", lambda: (1 << 40, 64 * KIB))
    fill(A, B)
    make_room(Claim(), 1 << 30)
    assert kept() == [A, B]
    make_room(Claim(), 96 * KIB)
    assert kept() == [B]


@pytest.mark.slow
def test_what_another_process_uses_stays_with_its_tables_until_that_is_killed(weights):
    fill(A, f"{A}.12ab", B)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLAIMER], **pipes) as other:
        assert other.stdout.readline() == b"claimed\n"
        make_room(Claim(), 0)
        assert len([*weights.glob("*/data")]) == 2 and kept() == [A]
        other.kill()
    make_room(Claim(), 0)
    assert [path.name for path in weights.glob("*/*")] == ["lock"]


def test_a_model_over_the_limit_starts_and_evicts_what_the_release_left(weights):
    shutil.copytree(STORED / "node-cache", weights.parent)
    assert len(kept()) == 2
    values, _ = send(MODEL)
    assert_same_values(values, values_of(open_model(str(MODEL)).checkpoint))
    assert len(kept()) == 1 and send(MODEL)[1] == 0


def test_a_start_holds_its_headers_and_a_stage_all_of_its_models_files(tmp_path, monkeypatch):
    with hub_in_process(tmp_path, monkeypatch) as hub:
        shutil.copytree(MODEL, hub.root / "m")
        source = open_model("org/m")
        make_room(Claim(), 0)
        assert len(own := kept()) == 1
        checkpoint, (file,) = share("org/m")
        fill(f"sha256-{A}")
        of_another_stage = replace(file, path="other", hub=replace(file.hub, sha256=A))
        stage = StageFiles(checkpoint, range(1), [file, of_another_stage])
        del source
        make_room(Claim(), 0)
        assert kept() == sorted([*own, f"sha256-{A}"])
        del stage
        gc.collect()
        make_room(Claim(), 0)
        assert kept() == []


def test_a_frozen_holder_of_the_lock_stops_no_start_and_its_claim_counts_later(monkeypatch):
    monkeypatch.setattr(claims, "_PATIENCE_S", 0.05)
    fill(A, B)
    with claimed_keys():
        (claim := Claim()).add([A])
        assert send(MODEL)[1] > 0 and len(kept()) == 3
    gc.collect()
    make_room(Claim(), 0)
    assert kept() == [*claim.keys] == [A]


def test_a_frozen_writer_of_a_file_stops_no_other(monkeypatch):
    monkeypatch.setattr(range_cache, "_LOCK_S", 0.05)
    fill(A)
    cache = range_cache.RangeCache(A)
    with open(cache.path) as frozen:
        fcntl.flock(frozen, fcntl.LOCK_EX)
        cache.store(0, b"abc", 5)
    assert cache.path.read_bytes()[:3] == b"abc" and cache.missing([(0, 5)]) == [(3, 5)]


def test_what_is_stored_during_a_slow_removal_stays(monkeypatch):
    remove = eviction.remove_folder
    monkeypatch.setattr(eviction, "remove_folder", lambda folder: (fill(A), remove(folder)))
    fill(A)
    make_room(Claim(), 0)
    assert [len(file.folders) for file in cached_files()] == [1]


def test_nothing_goes_where_there_are_no_locks_to_tell_what_is_in_use(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    fill(A)
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert send(MODEL)[1] > 0 and len(kept()) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", 500), ("12.5 %", 125), ("1.5gib", 3 << 29), ("2T", 2 << 40), (" 3 GB", 3 * 10**9)],
)
def test_the_limit_is_half_of_the_disk_or_a_size_or_a_share(monkeypatch, text, expected):
    monkeypatch.setattr(eviction, "_disk_bytes", lambda: (1000, 0))
    monkeypatch.setenv(SIZE_VARIABLE, text)
    assert limit_bytes() == expected


@pytest.mark.parametrize("text", ["1.5gib", "2T", "3 GB", ".5p", "2000000B"])
def test_a_size_means_the_same_in_a_setting(monkeypatch, text):
    monkeypatch.setenv(SIZE_VARIABLE, text)
    assert Settings(memory=text).memory == (limit_bytes(),)


@pytest.mark.parametrize("text", ["500", "0.5", "-1GiB", "101%", "1,5GiB", "lots"])
def test_a_limit_that_is_unclear_is_refused_and_evicts_nothing(monkeypatch, text):
    fill(A)
    monkeypatch.setenv(SIZE_VARIABLE, text)
    with refused(f"{SIZE_VARIABLE}={text!r}", "500GiB"):
        send(MODEL)
    assert kept() == [A]
