"""Every use of Ray's private APIs. Check each against a new Ray before raising the cap on it."""

import os
from typing import Any

import ray

_core: Any = ray._raylet


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    return ray._private.state.available_resources_per_node()


def draining_nodes() -> set[str]:
    """The ids of those that Ray has been told will be taken away."""
    return {*ray._private.state.state.get_draining_nodes()}


def start_times() -> dict[str, int]:
    """By node id, in milliseconds on that node's clock."""
    worker: Any = ray._private.worker.global_worker
    nodes = worker.gcs_client.get_all_node_info()
    return {node.node_id.hex(): node.start_time_ms for node in nodes.values()}


def actor_address(actor: Any) -> tuple[str, int] | None:
    """Where its worker process listens, once it has one."""
    found = ray._private.state.actors(actor._actor_id.hex()).get("Address", {})
    host, port = found.get("IPAddress"), found.get("Port")
    return (host, port) if host and port else None


def has_actor_died(actor_id: str) -> bool:
    return ray._private.state.actors(actor_id).get("State") in ("DEAD", "RESTARTING", None)


def is_in_task_or_actor() -> bool:
    return ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def show_all_gpus() -> None:
    """Have this actor see the GPUs that its node does, whatever Ray has hidden from it."""
    visible = ray._private.worker.global_worker.original_visible_accelerator_ids["GPU"]
    if visible is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)


def auto_address() -> str:
    """What "auto" stands for. Raises ConnectionError if no Ray runs on this machine."""
    return ray._private.services.get_ray_address_from_environment("auto", None)


def raylet_sockets(address: str, timeout_s: float) -> list[str]:
    """The path of each node's socket. It asks the head, and does not join it."""
    nodes = _core.GcsClient(address=address).get_all_node_info(timeout=timeout_s)
    return [node.raylet_socket_name for node in nodes.values()]


def set_prints_news(is_on: bool) -> None:
    """Whether Ray prints its own messages, such as the loss of a node, on stdout."""
    ray._private.worker._worker_logs_enabled = is_on


def reread_environment() -> None:
    """Ray's core read its variables when it was imported."""
    _core.Config.initialize("")


def init_on_loopback(temp_dir: str, **options: Any) -> None:
    """Start a Ray that no other machine can join, with its sockets and logs in that folder."""
    constants = ray._private.ray_constants
    could_cluster = constants.ENABLE_RAY_CLUSTER
    constants.ENABLE_RAY_CLUSTER = False  # read from the environment when Ray was imported
    try:
        ray.init("local", _temp_dir=temp_dir, **options)
    finally:
        constants.ENABLE_RAY_CLUSTER = could_cluster


def keep_serve_port_on_loopback() -> None:
    """In a Serve replica's constructor. After it, Serve opens a gRPC port on every interface.

    That is used only if Serve is told to call by gRPC.
    """
    from grpc.aio._server import Server
    from ray.serve._private import constants

    if constants.RAY_SERVE_USE_GRPC_BY_DEFAULT or constants.RAY_SERVE_PROXY_USE_GRPC:
        return

    def on_loopback(add_port: Any) -> Any:
        return lambda server, address, *more: add_port(
            server, "127.0.0.1:0" if address == "[::]:0" else address, *more
        )

    for name in ("add_insecure_port", "add_secure_port"):
        setattr(Server, name, on_loopback(getattr(Server, name)))
