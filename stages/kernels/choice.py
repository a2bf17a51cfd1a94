"""Chooses and opens a set of kernels. Each set is imported only when it is used."""

import logging
import os

from stages.errors import StagelineError
from stages.kernels.cpu.library import LibraryMissingError, load_library
from stages.kernels.interface import Kernels

logger = logging.getLogger("stageline")


def check_device(device: str) -> None:
    from stages.machine import count_gpus

    if device != "cpu" and int(device.partition(":")[2] or 0) >= count_gpus():
        raise StagelineError(f"device={device!r} is not there. Use device='cpu'.")


def choose_kernels(asked: str, device: str, must_be_exact: bool) -> str:
    """Resolve "auto". A choice that cannot be met is an error, never a silent fallback."""
    if asked == "reference" or device != "cpu":
        if asked == "cpu":
            raise StagelineError(f"kernels='cpu' cannot run on {device!r}; use device='cpu'.")
        if must_be_exact:
            raise StagelineError(
                "exact=True cannot be met by the reference kernels; "
                "use kernels='cpu' and device='cpu'."
            )
        return "reference"
    try:
        load_library()
    except LibraryMissingError as reason:
        remedy = "Install a C compiler, then install Stageline again."
        if asked == "cpu" or must_be_exact:
            raise StagelineError(f"The cpu kernels {reason}. {remedy}") from None
        logger.warning("The cpu kernels %s, so the slow path is in use. %s", reason, remedy)
        return "reference"
    return "cpu"


def open_kernels(name: str, device: str, threads: int, exact: bool = False) -> Kernels:
    if name == "cpu":
        from stages.kernels.cpu.kernels import CpuKernels

        return CpuKernels(threads, is_portable=os.environ.get("STAGELINE_PORTABLE") == "1")
    from stages.kernels.reference.kernels import ReferenceKernels

    return ReferenceKernels(device, threads)
