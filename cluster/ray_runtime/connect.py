"""Connects this process to a running Ray, or says within seconds why that cannot be done."""

import logging
import os
import socket

import ray

from cluster.pipeline import NoClusterError
from cluster.ray_runtime import private_api
from stages.errors import StagelineError

_CONNECT_S = 3


def connect_to(address: str) -> None:
    if "://" in address:
        raise StagelineError(
            f"address={address!r} is not a head's HOST:PORT. The coordinator must run on one of "
            "the cluster's nodes; send the script there with `ray job submit` or `ray submit`."
        )
    if address == "auto":
        try:
            address = private_api.auto_address()
        except ConnectionError:
            raise NoClusterError(
                "address='auto' finds no Ray on this machine. Run `stageline head` here, or "
                "`stageline join HEAD` to join one. `ray start` does as well."
            ) from None
    _check_reachable(address)
    _check_membership(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        _check_token(error, address)
        raise StagelineError(
            f"Cannot join the Ray at {address}: {reason.rstrip('.')}. Run this on one of its "
            "nodes, with the versions of Python and Ray that it was started with."
        ) from None


def _check_membership(address: str) -> None:
    """From a machine that is not one of its nodes, joining a Ray hangs."""
    try:
        sockets = private_api.raylet_sockets(address, _CONNECT_S)
    except Exception as error:  # `ray.init` will meet any other fault, and say more about it
        if _is_about_token(error) and "RAY_AUTH_MODE" not in os.environ:
            os.environ["RAY_AUTH_MODE"] = "token"  # only newer Rays send theirs by default
            private_api.reread_environment()
            return _check_membership(address)
        _check_token(error, address)
        return
    if not any(map(os.path.exists, sockets)):
        raise NoClusterError(
            f"This machine is not a node of the Ray at {address}. Run `stageline join "
            f"{address}` here, or `ray start --address {address}`, with `--num-cpus 0` to take no "
            "stage. Or send the job there with `ray job submit`."
        )


def _is_about_token(error: Exception) -> bool:
    return "Authentication" in type(error).__name__ or "token" in str(error).lower()


def _check_token(error: Exception, address: str) -> None:
    if _is_about_token(error):
        raise StagelineError(
            f"The Ray at {address} refused this machine's token. Copy ~/.ray/auth_token from "
            "its head or set RAY_AUTH_TOKEN to the same value, and set RAY_AUTH_MODE=token."
        ) from None


def _check_reachable(address: str) -> None:
    """Ray itself goes on trying for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise StagelineError(f"address={address!r} is neither auto nor HOST:PORT, as in head:6379.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise NoClusterError(
            f"Cannot reach Ray's head at {address}: {getattr(error, 'strerror', None) or error}. "
            "Check that `stageline head` or `ray start --head` runs there, and that the port is "
            "open."
        ) from None
