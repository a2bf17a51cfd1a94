"""What a fleet's replicas start from, and what is refused before any does."""

import contextlib
import sys
from unittest.mock import Mock

import pytest
import yaml

from stageline import Settings, build_app
from stageline.fleet.hosting import Keys
from stageline.fleet.recipe import portable, share_out
from stageline.server.access import Access
from stageline.server.errors import ApiError
from tests.support.checks import CHECKOUT, cli, refused

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("given", "count", "nodes", "expected"),
    [
        ({}, 2, [(8, 0)], (1, 4, "inline", {"num_cpus": 4})),
        ({}, 3, [(0, 0), (8, 0), (8, 0)], (1, 4, "inline", {"num_cpus": 4})),
        ({}, 4, [(2, 0)], (1, 1, "inline", {"num_cpus": 0.5})),
        ({"stages": 2}, 2, [(8, 0)], (2, 2, "ray", {})),
        ({"device": "cpu"}, 2, [(8, 2)], (1, 4, "inline", {"num_cpus": 4})),
        ({}, 2, [(8, 2)], (1, None, "inline", {"num_gpus": 1})),
        ({}, 2, [(8, 4), (8, 4)], (4, None, "ray", {})),
    ],
)
def test_replicas_share_out_the_machines(given, count, nodes, expected):
    settings, resources = share_out(Settings(**given), count, nodes)
    assert (settings.num_stages, settings.threads, settings.runtime, resources) == expected


def test_paths_mean_the_same_in_any_folder(model, monkeypatch):
    monkeypatch.chdir(model.parent)
    path, settings = portable(model.name, Settings(kv_store="kv", speculate=model.name))
    assert path == settings.speculate == str(model)
    assert settings.kv_store == str(model.parent / "kv")
    path, settings = portable(f"{model.name}:Q8_0", Settings(speculate=f"{model.name}:Q8_0"))
    assert path == settings.speculate == f"{model}:Q8_0"


def test_a_folder_with_the_name_of_a_drafter_is_no_draft_model(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ngram").mkdir()
    assert portable(str(model), Settings(speculate="ngram"))[1].speculate == "ngram"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"api_key": "secret"}, "api_key_file"),
        ({"port": 80}, "http_options"),
        ({"replicas": 0}, "replicas"),
        ({"replica": 2}, "replica"),
        ({"device": "cuda:1"}, "device=cuda,"),
        ({"api_key_file": "keys", "no_api_key": True}, "contradict"),
    ],
)
def test_bad_arguments_are_refused(model, arguments, words):
    pytest.importorskip("ray.serve")
    with refused(words):
        build_app({"model": str(model)} | arguments)


def test_without_the_extra_it_says_what_to_install(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "cluster.ray_runtime.serve_app", None)
    with refused("'.[serve]'"):
        build_app({"model": str(model)})


@pytest.mark.slow
def test_the_command_refuses_a_trace(model):
    done = cli("serve", model, "--replicas=2", "--trace=steps.json")
    assert done.returncode == 1 and "--trace follows one pipeline" in done.stderr


def test_a_front_never_falls_back_on_no_key(tmp_path, monkeypatch):
    monkeypatch.delenv("STAGELINE_API_KEY", raising=False)
    (tmp_path / "keys").write_text("\n \n")
    with refused("empty"):
        Keys(str(tmp_path / "keys"), False, False).read()
    with refused("not on this front's node"):
        Keys(None, False, is_expected=True).read()
    access = Access(is_local=True)
    assert access.admit("/status", {}, "127.0.0.1") == access.admit("/health", {}, "10.0.0.7")
    with pytest.raises(ApiError, match="only on loopback"):
        access.admit("/status", {}, "10.0.0.7")


def test_serve_takes_the_config_of_the_ray_service(model):
    schema = pytest.importorskip("ray.serve.schema")
    service = yaml.safe_load((CHECKOUT / "configs/clusters/kuberay-service.yaml").read_text())
    config = schema.ServeDeploySchema(**yaml.safe_load(service["spec"]["serveConfigV2"]))
    (app,) = config.applications
    replicas = build_app(app.args | {"model": str(model)})._bound_deployment.init_args[1]
    replicas = replicas._bound_deployment
    assert [own.name for own in app.deployments] == [replicas.name]
    assert replicas.ray_actor_options["num_gpus"] == 1


@pytest.mark.parametrize(
    ("resources", "free_cores", "wait_s", "refusal"),
    [
        ({}, [0], 0, None),
        ({"num_cpus": 2}, [2, 3], 0, None),
        ({"num_cpus": 2}, [1, 3], 0, "2 CPUs on one node, so Ray has room for 1 of 2"),
        ({"num_cpus": 2, "num_gpus": 1}, [4], 0, "2 CPUs and 1 GPU on one node"),
        ({"num_cpus": 2}, [1, 3], 1e-9, "no room for a replica"),
    ],
)
def test_a_replica_that_is_slow_to_start_is_waited_for_if_it_has_room(
    monkeypatch, resources, free_cores, wait_s, refusal
):
    serve = pytest.importorskip("ray.serve")
    from cluster.ray_runtime import serve_launch

    slow = {"Replica": Mock(message="2 replicas have taken more than 30s to be scheduled.")}
    statuses = iter([None] + [Mock(status="DEPLOYING", deployments=slow)] * 2)
    launch, nodes = serve_launch.Launch("tiny", True, {}), [{"CPU": own} for own in free_cores]
    monkeypatch.setattr(launch, "_status", lambda: next(statuses, Mock(status="RUNNING")))
    for name in ("start", "run_many", "get_deployment_handle"):
        monkeypatch.setattr(serve, name, Mock())
    monkeypatch.setattr(serve_launch, "free_resources", lambda: dict(enumerate(nodes)))
    monkeypatch.setattr(serve_launch, "_POLL_S", 0)
    with refused(refusal) if refusal else contextlib.nullcontext():
        launch.deploy(serve_launch.ReplicaPlan(print, 2, resources, 5), "", wait_s)


def test_a_front_whose_serve_has_been_shut_down_ends_with_the_reason(monkeypatch):
    serve = pytest.importorskip("ray.serve")
    from ray.exceptions import ActorDiedError

    from cluster.ray_runtime.serve_launch import Launch

    for name in ("status", "delete"):
        monkeypatch.setattr(serve, name, Mock(side_effect=ActorDiedError))
    (launch := Launch("tiny", True, {}))._is_in_use = True
    with refused("tiny has been deleted"):
        launch._check()
    launch.end()
