"""What a GPU and the cuda kernels need. Importing this loads neither torch nor Triton."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

from stages.errors import StagelineError

_OLDEST_CARD = (8, 0)  # the first with bfloat16


def check_device(device: str) -> None:
    """Raise unless torch can use the device."""
    if not device.startswith("cuda"):
        return
    import torch

    if torch.version.cuda is None:
        raise StagelineError(
            f"device={device!r} needs a CUDA build of torch, and {torch.__version__} is not one. "
            "Install one from pytorch.org, or use device='cpu'."
        )
    count = torch.cuda.device_count()
    if count == 0:
        raise StagelineError(
            f"device={device!r} is not there: torch sees no GPU. Check the NVIDIA driver and "
            "CUDA_VISIBLE_DEVICES, or use device='cpu'."
        )
    if int(device.partition(":")[2] or 0) >= count:
        raise StagelineError(
            f"device={device!r} is not there: the last GPU that torch sees is 'cuda:{count - 1}'. "
            "Use that or an earlier one."
        )


def find_obstacle(device: str) -> str | None:
    """Why the cuda kernels cannot run on a device that torch can use, with the remedy."""
    if importlib.util.find_spec("triton") is None:
        return "The cuda kernels need Triton, which is not installed. Run: pip install triton."
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device == "cpu":
        return (
            None
            if is_interpreted
            else (
                "kernels='cuda' runs on device='cpu' only in Triton's slow interpreter. "
                "Use kernels='auto', or set TRITON_INTERPRET=1 to test them."
            )
        )
    if is_interpreted:
        return f"TRITON_INTERPRET=1 cannot drive {device!r}. Unset it, or use device='cpu'."
    import torch

    card = torch.cuda.get_device_properties(device)
    if (card.major, card.minor) < _OLDEST_CARD:
        return (
            f"{card.name} has compute capability {card.major}.{card.minor}, and the cuda kernels "
            "need 8.0. Use a newer card, or kernels='reference'."
        )
    # Triton builds a small extension module on first use. Debian's own scheme names no headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    if not header.exists():
        return (
            f"Triton needs the Python headers, and {header} is missing. "
            f"Install them, as with: apt install python{sysconfig.get_python_version()}-dev."
        )
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is on PATH. Install one."
    return None
