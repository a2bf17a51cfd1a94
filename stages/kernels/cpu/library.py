"""Loads the C library, and wraps its thread pool and its recorded programs."""

import ctypes
import functools
import itertools
import os
import struct
import sys
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from importlib.machinery import PathFinder
from typing import Any

import numpy as np

from stages.errors import first_line
from stages.kernels.cpu.sources import source_hash
from stages.tensors.weight_types import WeightType

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "sl_source_hash": (c_char_p,),
    "sl_instruction_set": (c_char_p, c_int64),
    "sl_new_pool": (c_void_p, c_int64, c_int64),
    "sl_free_pool": (None, c_void_p),
    "sl_new_program": (c_void_p, c_void_p),
    "sl_free_program": (None, c_void_p),
    "sl_record": (c_int, c_void_p, c_char_p, c_char_p, c_size_t),
    "sl_replay": (c_int64, c_void_p, c_int64, c_int64),
    "sl_count_tasks": (c_int64, c_void_p, c_int64, c_int64),
    "sl_find_type": (c_int64, c_char_p),
    "sl_panel_bytes": (c_int64, c_int64, c_int64),
    "sl_pack": (None, c_int64, c_void_p, c_int64, c_int64, c_int64, c_void_p),
}
_PAUSE_EVERY_US = 700


class LibraryMissingError(Exception):
    """Says why the C library cannot be used."""


@functools.cache
def load_library() -> ctypes.CDLL:
    # A script in a checkout imports the checkout, while pip built the library where it installed.
    installed = [os.path.join(folder, "stages", "kernels", "cpu") for folder in sys.path]
    spec = PathFinder.find_spec("_native", [os.path.dirname(__file__), *installed])
    if spec is None or spec.origin is None:
        raise LibraryMissingError("were not built")
    try:
        library = ctypes.CDLL(spec.origin)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise LibraryMissingError(f"cannot be loaded ({first_line(error)})") from None
    if library.sl_source_hash().decode() != source_hash():
        raise LibraryMissingError("were built from other sources")
    return library


def instruction_sets() -> list[str]:
    """Those that this processor can run, from the fastest down to "portable"."""
    names = map(load_library().sl_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def chosen_instructions() -> str:
    return instruction_sets()[-1 if os.environ.get("STAGELINE_PORTABLE") == "1" else 0]


def type_number(weight_type: WeightType) -> int:
    """As csrc/weight_types.h counts it."""
    number: int = load_library().sl_find_type(weight_type.name.encode())
    assert number >= 0, f"the library has no {weight_type.name}"
    return number


class Struct:
    """A C struct of eight-byte fields, which keeps alive whatever they point to.

    A field is an int, a float, None for null, or something to point at: an array or a Struct.
    """

    def __init__(self, *fields: Any) -> None:
        self._fields = fields
        layout = "".join("d" if isinstance(field, float) else "q" for field in fields)
        values = [address_of(f) if isinstance(f, np.ndarray | Struct) else f or 0 for f in fields]
        self.words = np.frombuffer(bytearray(struct.pack(layout, *values)), np.int64)


def address_of(target: np.ndarray | Struct) -> int:
    return (target.words if isinstance(target, Struct) else target).ctypes.data


class Pool:
    """Threads that sleep while no program runs."""

    def __init__(self, threads: int, instructions: str) -> None:
        library = load_library()
        rank = instruction_sets().index(instructions)
        self.handle = _allocated(library.sl_new_pool(threads, rank))
        self.on_pause: Callable[[], None] | None = None
        # At exit another thread may still be replaying, so the system cleans up instead.
        weakref.finalize(self, library.sl_free_pool, self.handle).atexit = False


class Program:
    """Operations that are recorded once, and replayed in one call that releases the GIL."""

    def __init__(self, pool: Pool) -> None:
        self._library, self._pool = load_library(), pool
        self._handle = _allocated(self._library.sl_new_program(pool.handle))
        self._arguments: list[Struct] = []
        weakref.finalize(self, self._library.sl_free_program, self._handle).atexit = False

    def add(self, name: str, *fields: Any) -> None:
        """The fields are those of the operation's struct in csrc/, in order."""
        self._arguments.append(Struct(*fields))
        data = self._arguments[-1].words.tobytes()
        status = self._library.sl_record(self._handle, name.encode(), data, len(data))
        assert status != 1, f"no operation {name} takes {len(fields)} fields"
        _allocated(status == 0)

    def replay(self) -> None:
        on_pause, first = self._pool.on_pause, 0
        while first := self._library.sl_replay(
            self._handle, first, _PAUSE_EVERY_US if on_pause else 0
        ):
            assert on_pause
            on_pause()


def _allocated(result: int | None) -> int:
    if not result:
        raise MemoryError("the kernels could not allocate their working memory")
    return result
