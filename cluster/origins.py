"""Checks that an actor runs the coordinator's own Stageline, before anything is imported there."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cluster.actor import Remote, actor_class, gather


def start_workers(
    remotes: Sequence[Remote], environment: dict[str, str], timeout_s: float
) -> list[tuple[str, str | None]]:
    """Each actor's versions, and what keeps it from running, if anything does."""
    own_version = actor_class()().identify()[1]["stageline"]
    identities = gather(remotes, [r.actor.identify.remote().future() for r in remotes], timeout_s)
    problems = [_problem(origins, found["stageline"], own_version) for origins, found in identities]
    fit = [remote for remote, problem in zip(remotes, problems) if problem is None]
    gather(fit, [remote.actor.start.remote(environment).future() for remote in fit], timeout_s)
    versions = [", ".join(f"{k} {v}" for k, v in found.items() if v) for _, found in identities]
    return list(zip(versions, problems))


def _problem(origins: Mapping[str, str | None], version: str | None, own: str) -> str | None:
    home = origins["stageline"]
    if home is None:
        return "Stageline is not installed. Install it in the Python that Ray was started with."
    if version != own:
        return (
            f"Stageline is version {version}, and the coordinator's is {own}. Install {own} there."
        )
    for name, origin in origins.items():
        if origin is None or Path(origin).parent.parent != Path(home).parent.parent:
            return f"{origin or 'A folder'} hides Stageline's own {name!r} package. Rename it."
    return None
