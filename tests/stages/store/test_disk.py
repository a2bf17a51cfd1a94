"""The disk tier's files, their limit, and what a fault does to them."""

import os
import shutil
import stat

import pytest

from stages.store.disk import Disk, stored_files
from stages.store.node_store import NodeStore
from tests.support.checks import STORED, refused, wait_until
from tests.support.shelves import MODEL, found, key_of, write

pytestmark = pytest.mark.quick
FILE_BYTES, NUM_FILES = 4096, 10


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(folder):
    store = NodeStore(Disk(str(folder), NUM_FILES * FILE_BYTES))
    yield store
    store.close()


def path_of(folder, number):
    return folder / "kv-v1" / MODEL / "0-3-4" / key_of(number).hex()


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.glob("kv-v1/*/*/*")}


def test_the_stored_sample_is_read_and_is_what_is_written(store, folder):
    shutil.copytree(STORED / "kv-v1", folder / "kv-v1")
    assert found(store, range(3)) == found(store, range(3), states=[4]) == [0, 1]
    assert found(store, range(3), model="f" * 32) == []
    shutil.rmtree(folder)
    write(store, range(2))
    assert contents(folder) == contents(STORED)


def test_any_flipped_bit_or_torn_end_is_a_miss_and_is_written_again(store, folder):
    write(store, range(2))
    path = path_of(folder, 1)
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        flipped = whole[:at] + bytes([byte ^ 1 << at % 8]) + whole[at + 1 :]
        for damaged in (flipped, whole[:at], whole[:at].ljust(len(whole), b"\0")):
            path.write_bytes(damaged)
            assert found(store, range(2)) == [0] and not path.exists(), at
    write(store, range(2))
    assert path.read_bytes() == whole


def test_a_file_under_another_name_is_a_miss(store, folder):
    write(store, [0])
    shutil.copy(path_of(folder, 0), path_of(folder, 1))
    shutil.copytree(folder / "kv-v1" / MODEL, folder / "kv-v1" / ("f" * 32))
    assert found(store, range(2)) == [0] and found(store, [0], model="f" * 32) == []


def test_the_least_recently_used_go_first_and_a_prefix_loses_its_end_before_its_start(
    store, folder
):
    for numbers in (range(4), range(4, 10), range(4), range(10, 12)):
        write(store, numbers)
    held_bytes = sum(size for _, size, _ in stored_files(folder))
    assert store.usage().disk_bytes == held_bytes <= NUM_FILES * FILE_BYTES
    assert found(store, range(12)) == [*range(8), 10, 11]


def test_what_another_process_writes_counts_towards_the_limit(store, folder):
    other = NodeStore(Disk(str(folder), NUM_FILES * FILE_BYTES))
    for number in range(30):
        write((store, other)[number % 2], [number])
        assert len(stored_files(folder)) <= NUM_FILES + 1
    other.close()


def test_a_folder_that_is_deleted_when_full_is_used_again(store, folder):
    write(store, range(NUM_FILES))
    shutil.rmtree(folder)
    assert found(store, range(3)) == []
    write(store, range(3))
    assert found(store, range(3)) == [0, 1, 2] and store.usage().disk_bytes == 3 * FILE_BYTES


def test_a_dead_writers_draft_is_removed_and_a_live_ones_is_not(store, folder):
    write(store, [0])
    dead, live = (path_of(folder, 0).with_name(f".draft-{name}") for name in ("dead", "live"))
    dead.touch(), live.touch()
    os.utime(dead, (0, 0))
    write(store, [1])
    assert (dead.exists(), live.exists()) == (False, True)


def test_files_that_the_store_did_not_make_are_neither_counted_nor_removed(store, folder):
    write(store, [0])
    page = path_of(folder, 0)
    spared = [parent / name for parent in page.parents[:3] for name in ("notes", "my.draft-1")]
    for path in spared:
        path.write_text("x")
        os.utime(path, (0, 0))
    write(store, range(1, 3 * NUM_FILES))
    assert all(path.exists() for path in spared) and not page.exists()
    assert store.usage().disk_bytes == FILE_BYTES * len(found(store, range(3 * NUM_FILES)))


def test_only_the_owner_can_read_any_of_it(store, folder):
    mask = os.umask(0)
    try:
        write(store, [0])
    finally:
        os.umask(mask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *sorted(folder.rglob("*")))]
    assert modes == [0o700] * 4 + [0o600]
    (folder / "kv-v1").chmod(0o755)
    assert found(store, [0]) == [0] and stat.S_IMODE((folder / "kv-v1").stat().st_mode) == 0o700


def test_a_folder_that_is_a_link_or_another_users_is_not_used(store, folder, tmp_path, monkeypatch):
    write(store, [0])
    (tmp_path / "kv-v1").symlink_to(folder / "kv-v1")
    with refused("kv_store", "not a folder of your own"):
        Disk(str(tmp_path), 1 << 20).check()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    write(store, [1])
    assert found(store, range(2)) == [] and not path_of(folder, 1).exists()


def test_the_bytes_held_follow_what_others_write_and_clear(folder, monkeypatch):
    monkeypatch.setattr("stages.store.disk._RECOUNT_S", 0)
    store, other = (NodeStore(Disk(str(folder), 1 << 30)) for _ in range(2))
    write(store, [0])
    write(other, range(1, 4))
    wait_until(lambda: store.usage().disk_bytes == 4 * FILE_BYTES)
    shutil.rmtree(folder)
    wait_until(lambda: store.usage().disk_bytes == 0)
    store.close()
    other.close()
