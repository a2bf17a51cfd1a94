"""Spares Triton's interpreter the chores that take most of its time and change no result."""

import functools
import gc
from collections.abc import Callable, Hashable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from triton.language import core
from triton.runtime import interpreter


@functools.cache
def hasten() -> None:
    """For the rest of this process, which can then compile no kernel."""
    # It repeats each sum and product in 64 bits, for an assertion that only `debug` makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_language_once()
    _remember_types()
    gc.set_threshold(50_000)


def _patch_language_once() -> None:
    """Each launch, and each call within one, would search triton.language for what to patch."""
    patch, nothing_to_undo = interpreter._patch_lang, SimpleNamespace(restore=lambda: None)

    def patch_for_good(function: Callable[..., Any]) -> SimpleNamespace:
        patch(function)
        return nothing_to_undo

    interpreter._patch_lang = _remembered(patch_for_good, lambda function: function.__module__)


def _remember_types() -> None:
    """Each operation would build and check its types anew. A type's name says all about it."""
    block, tensor = core.block_type, core.tensor
    make_block, make_tensor = block.__init__, tensor.__init__

    def block_fields(element: Any, shape: Any) -> dict[str, Any]:
        make_block(made := object.__new__(block), element, shape)
        return vars(made)

    def tensor_fields(kind: Any) -> dict[str, Any]:
        make_tensor(made := object.__new__(tensor), None, kind)
        return vars(made)

    of_block = _remembered(block_fields, lambda element, shape: (element.name, *shape))
    of_tensor = _remembered(tensor_fields, lambda kind: kind.name)

    def new_block(self: Any, element_ty: Any, shape: Any) -> None:
        self.__dict__ = of_block(element_ty, shape).copy()

    def new_tensor(self: Any, handle: Any, type: Any) -> None:
        self.__dict__ = of_tensor(type) | {"handle": handle}

    block.__init__, tensor.__init__ = new_block, new_tensor
    block.to_ir = _remembered(block.to_ir, lambda kind, _: kind.name)
    block.with_element_ty = _remembered(block.with_element_ty, lambda a, b: (a.name, b.name))
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.name)


def _remembered(function: Callable[..., Any], key_of: Callable[..., Hashable]) -> Any:
    known: dict[Hashable, Any] = {}

    def recall(*arguments: Any) -> Any:
        if (key := key_of(*arguments)) not in known:
            known[key] = function(*arguments)
        return known[key]

    return recall
