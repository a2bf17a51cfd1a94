"""How many requests a model costs, and what comes of the Hub's refusals."""

import fcntl
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

from stages.checkpoints.formats import open_model
from stages.checkpoints.storage import hub_file, range_cache
from stages.checkpoints.storage.model_files import ModelFiles
from stages.checkpoints.storage.range_cache import PIECE_BYTES, joined
from tests.support.checks import refused, wait_until
from tests.support.fake_hub import TOKEN, hub_in_process, make_server, serving
from tests.support.nodes import assert_same_values, load_on_node, share, values_of

WEIGHTS = "model.safetensors"
MOMENTS = {
    "look-up": lambda request: request.path == "/api/models/org/m",
    "listing": lambda request: "/revision/" in request.path,
    "config": lambda request: request.path.endswith("/config.json"),
    "hash": lambda request: request.path.endswith(WEIGHTS) and request.command == "HEAD",
    "header": lambda request: first_byte(request) == 0,
    "ranges": lambda request: (first_byte(request) or 0) > 100_000,
    "whole": lambda request: (
        request.path.endswith(WEIGHTS) and request.command == "GET" and first_byte(request) is None
    ),
}


def first_byte(request):
    wanted = request.headers["Range"]
    return wanted and int(wanted.removeprefix("bytes=").partition("-")[0])


@pytest.fixture
def hub(tmp_path, monkeypatch, model):
    """Its model has 200 pieces. Waiting takes no time, and is noted in `waits_s`."""
    with hub_in_process(tmp_path, monkeypatch) as server:
        shutil.copytree(model, server.root / "m")
        server.waits_s, server.piece_bytes = [], (model / WEIGHTS).stat().st_size // 200
        for module in (range_cache, hub_file):
            monkeypatch.setattr(module, "PIECE_BYTES", server.piece_bytes)
        for module in ("huggingface_hub.utils._http", "stages.checkpoints.storage.hub_errors"):
            monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=server.waits_s.append))
        monkeypatch.setattr("stages.checkpoints.storage.stage_files._CONNECTIONS", 1)
        server.expected = values_of(open_model(str(model)).checkpoint)
        yield server


def load(is_whole=False, name="org/m"):
    """The tensors' values, as one machine gets them or as a cluster's node does."""
    if not is_whole:
        return load_on_node(*share(name))[0]
    source = open_model(name)
    return values_of(ModelFiles(source).download_whole(source.checkpoint))


def refuse(hub, moment, status, headers, for_s=float("inf")):
    hub.refuse = lambda request: (
        sum(hub.waits_s) < for_s and MOMENTS[moment](request) and (status, headers)
    )


@pytest.mark.parametrize("route", ["Hub", "coordinator"])
def test_neighbouring_pieces_share_a_request_and_none_fails(hub, monkeypatch, route):
    with serving(make_server(hub.root)) as cdn:
        hub.cdn = cdn.url
        checkpoint, files = share("org/m")
        monkeypatch.setattr(type(files[0]), "route", lambda file: route)
        hub.requests.clear()
        assert_same_values(load_on_node(checkpoint, files)[0], hub.expected)
    assert len(hub.requests) == 200 / 8 and hub.waits_s == []
    assert ({*hub.statuses}, {*cdn.statuses}) == ({200, 302}, {206})


def test_a_run_spans_padding_but_not_another_stages_tensors():
    assert joined([(0, 100), (128, 200), (9000, 9100)]) == [(0, 200), (9000, 9100)]
    pieces = [(i * PIECE_BYTES, (i + 1) * PIECE_BYTES) for i in range(9)]
    assert joined(pieces) == [(0, 64 << 20), (64 << 20, 72 << 20)]


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(
    "headers", [{"Retry-After": 200}, {"RateLimit": '"resolvers";r=0;t=200'}], ids=["after", "t"]
)
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_asks(hub, moment, headers):
    refuse(hub, moment, 429, headers, for_s=200)
    assert_same_values(load(moment == "whole"), hub.expected)
    assert hub.waits_s == [201]


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(
    ("status", "pause_s", "waits_s"), [(429, 86_400, []), (503, 300, [301] * 2)]
)
def test_pauses_of_over_eleven_minutes_in_all_are_refused(hub, moment, status, pause_s, waits_s):
    refuse(hub, moment, status, {"Retry-After": pause_s})
    with refused(f"answered {status}", f"pause of {pause_s + 1:,} s", "Try again later"):
        load(moment == "whole")
    assert hub.waits_s == waits_s


def test_the_programs_own_downloads_wait_as_the_library_has_it(hub):
    open_model("org/m")
    refuse(hub, "whole", 429, {"Retry-After": 86_400}, for_s=1)
    hf_hub_download("org/m", WEIGHTS)
    assert hub.waits_s == [86_401]


@pytest.mark.parametrize("moment", MOMENTS)
def test_two_minutes_of_server_errors_are_outlasted(hub, moment):
    refuse(hub, moment, 503, {}, for_s=120)
    assert_same_values(load(moment == "whole"), hub.expected)
    assert 120 <= sum(hub.waits_s) < 140


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_hub_that_stays_down_is_given_up(hub, moment):
    refuse(hub, moment, 503, {"X-Error-Message": "Down for maintenance"})
    with refused("503 (Down for maintenance)", "Try again later"):
        load(moment == "whole")
    assert 120 <= sum(hub.waits_s) < 600


@pytest.mark.parametrize("moment", [name for name in MOMENTS if name != "hash"])
def test_a_refusal_is_given_at_once_in_the_hubs_words(hub, moment):
    refuse(hub, moment, 403, {"X-Error-Message": "This token may not read the repository."})
    with refused("403 (This token may not read the repository)", "what your token"):
        load(moment == "whole")
    assert hub.waits_s == []


def test_a_gate_is_named_with_the_hubs_words(hub):
    headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request awaits a review."}
    refuse(hub, "header", 403, headers)
    with refused("org/m is gated", "awaits a review"):
        load()


def test_a_busy_hub_is_waited_for_only_where_the_cache_falls_short(hub):
    open_model("org/m")  # as `plan` does, which leaves the weights on the Hub
    hub.refuse = lambda request: sum(hub.waits_s) < 30 and (429, {"Retry-After": 30})
    assert_same_values(load(is_whole=True), hub.expected)
    hub.waits_s.clear()
    assert_same_values(load(is_whole=True), hub.expected)
    assert hub.waits_s == []


def test_a_rate_limit_does_not_send_a_node_to_the_coordinator(hub):
    shared = share("org/m")
    hub.refuse = lambda request: not hub.waits_s and (429, {"Retry-After": 5})
    assert load_on_node(*shared)[1] == 0 and hub.waits_s == [6]
    hub.refuse = lambda request: (429, {"Retry-After": 86_400})
    assert shared[1][0].route() == "coordinator"  # unless it is too long to wait out


def test_a_reply_that_is_cut_short_goes_on_from_its_last_whole_piece(hub):
    shared = share("org/m")
    hub.most_bytes = hub.piece_bytes // 2
    with refused(WEIGHTS, "keep ending early"):
        load_on_node(*shared)
    hub.most_bytes = hub.piece_bytes * 9 // 2
    hub.requests.clear()
    assert_same_values(load_on_node(*shared)[0], hub.expected)
    assert len(hub.requests) <= 1 + 200 / 4


def test_a_token_goes_to_the_hub_alone_and_only_if_it_may(hub, monkeypatch):
    shutil.copytree(hub.root / "m", hub.root / "gated")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with serving(make_server(hub.root)) as cdn:
        hub.cdn = cdn.url
        with refused("gated", "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            load(name="org/gated")
        load(), load(is_whole=True)
        assert hub.tokens == {None}
        shutil.rmtree(range_cache.cache_folder())
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        cdn.tokens.clear()
        assert_same_values(load(name="org/gated"), hub.expected)
    assert f"Bearer {TOKEN}" in hub.tokens and cdn.tokens == {None}


@pytest.mark.quick
def test_a_wait_for_another_process_s_download_is_reported_once(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(constants, "FILELOCK_LOG_EVERY_SECONDS", 0.02)
    files = open_model("org/m").files
    etag = get_hf_file_metadata(hf_hub_url("org/m", WEIGHTS)).etag
    with (
        ThreadPoolExecutor(1) as pool,
        open(tmp_path / "hf" / ".locks" / "models--org--m" / f"{etag}.lock", "w") as held,
    ):
        fcntl.flock(held, fcntl.LOCK_EX)
        fetching = pool.submit(files.fetch, WEIGHTS)
        wait_until(lambda: caplog.messages)
        assert not wait([fetching], 0.3).done
    assert fetching.result().is_file()
    (message,) = caplog.messages
    assert f"another process to download {WEIGHTS} of org/m" in message
