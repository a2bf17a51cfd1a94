"""Chooses and opens a set of kernels. Each set is imported only when it is used."""

from stages.errors import StagelineError
from stages.kernels.interface import Kernels


def choose_kernels(asked: str, device: str, must_be_exact: bool) -> str:
    if asked == "cpu" or must_be_exact:
        raise StagelineError("Only the reference kernels exist; use kernels='reference'.")
    return "reference"


def open_kernels(name: str, device: str, threads: int) -> Kernels:
    from stages.kernels.reference.kernels import ReferenceKernels

    return ReferenceKernels(device, threads)
