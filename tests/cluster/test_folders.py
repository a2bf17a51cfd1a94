"""The folder in STAGELINE_SOCKETS."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from cluster.folders import PARENT
from cluster.ray_runtime.session import Session
from cluster.transport.links import LinkSetup
from cluster.transport.member import Member
from tests.support.checks import refused

pytestmark = pytest.mark.quick


@pytest.fixture
def short():
    folder = Path(tempfile.mkdtemp(prefix="", dir="/tmp"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def member():
    member = Member()
    yield member
    member.leave()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("problem", ["no such file", "not a directory", "denied", "too long"])
def test_a_folder_that_cannot_hold_sockets_is_named(short, member, monkeypatch, problem):
    folder = short / ("x" * (90 if problem == "too long" else 1))
    if problem == "not a directory":
        folder.touch()
    elif problem != "no such file":
        folder.mkdir(0o500 if problem == "denied" else 0o700)
    if problem == "denied" and os.access(folder, os.W_OK):
        pytest.skip("root may write anywhere")
    monkeypatch.setenv(PARENT, str(folder))
    with refused(folder, problem, PARENT, "at most 29 bytes"):
        Session(address=None, num_workers=1).wait_until_started()
    with refused(folder, problem, PARENT, "at most 89 bytes"):
        member.listen(LinkSetup(None))


def test_a_link_listens_in_the_longest_folder_allowed_by_a_path_that_others_can_dial(
    short, member, monkeypatch
):
    folder = short / ("x" * (88 - len(str(short))))
    folder.mkdir()
    monkeypatch.chdir(short)
    monkeypatch.setenv(PARENT, folder.name)
    inbox = member.listen(LinkSetup(None))
    assert inbox.startswith(f"ipc://{folder}/") and member.connect(inbox)
