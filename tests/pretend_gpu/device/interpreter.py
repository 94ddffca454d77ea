"""Runs Triton kernels in Triton's interpreter.

`TRITON_INTERPRET` would do so for the whole process, and only if it is set before Triton is imported. This does it
for one block, and leaves the same kernels ready to be compiled afterwards.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partialmethod
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from .state import Gpu, bare_torch, caller, on_gpu, require_memory, tensors_in


@contextmanager
def interpreted_triton(gpu: Gpu) -> Iterator[None]:
    if not find_spec("triton"):
        yield
        return
    triton = import_module("triton")
    interpreter = import_module("triton.runtime.interpreter")
    language = triton.language
    interpreted = cache(interpreter.InterpretedFunction)

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        tensors = tensors_in((*args, *kwargs.values()))
        name = kernel.fn.__name__
        with bare_torch():
            if not all(map(on_gpu, tensors)):
                raise ValueError(f"Pointer argument cannot be accessed from Triton (cpu tensor?) ({name}, {caller()})")
            require_memory(tensors, name)
            gpu.kernels[f"triton::{name}"] += 1
            gpu.on_kernel(kernel, args, tensors, [])
            if gpu.backing.type != "meta":
                interpreted(kernel.fn).run(*args, grid=grid, warmup=warmup, **kwargs)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(function.fn).rewrite()(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(triton.JITFunction, run=launch, __call__=call))
        for name, member in list(vars(language.tensor).items()):
            if isinstance(member, triton.JITFunction):  # The compiler binds these methods itself.
                stack.enter_context(patch.object(language.tensor, name, partialmethod(_call_method, member)))
        # The interpreter would replace the language's builtins at each call, which takes longer than a small kernel.
        users = SimpleNamespace(__globals__={"language": language, "core": language.core})
        stack.callback(interpreter._patch_lang(users).restore)
        stack.enter_context(patch.object(interpreter, "_patch_lang", lambda _: SimpleNamespace(restore=lambda: None)))
        # The tensors are on the host already. Its copies of them would form cycles, and so outlive the launch.
        no_copies = {"_init_args_hst": lambda _, *arguments: arguments, "_restore_args_dev": lambda *_: None}
        stack.enter_context(patch.multiple(interpreter.GridExecutor, **no_copies))
        stack.enter_context(patch.object(interpreter.InterpreterBuilder, "create_dot", _dot_of_bfloat16(interpreter)))
        stack.enter_context(patch.object(interpreter.InterpreterBuilder, "cast_impl", _rounding_cast(interpreter)))
        yield


def _rounding_cast(interpreter: Any) -> Any:
    """A GPU rounds to the nearest bfloat16, and ties to even. The interpreter would cut the last bits off."""
    plain_cast = interpreter.InterpreterBuilder.cast_impl

    def cast(builder: Any, source: Any, dtype: Any) -> Any:
        if not (source.dtype.scalar.is_fp32() and dtype.scalar.is_bf16()):
            return plain_cast(builder, source, dtype)
        bits = source.data.view("uint32")
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return interpreter.TensorHandle(rounded.astype("uint16"), dtype.scalar)

    return cast


def _dot_of_bfloat16(interpreter: Any) -> Any:
    """The interpreter holds bfloat16 as 16-bit integers, and its `dot` would multiply those."""
    create_dot = interpreter.InterpreterBuilder.create_dot

    def widened(handle: Any) -> Any:
        if not handle.dtype.is_bf16():
            return handle
        return interpreter.TensorHandle((handle.data.astype("uint32") << 16).view("float32"), interpreter.tl.float32)

    return lambda builder, left, right, *others: create_dot(builder, widened(left), widened(right), *others)


def _call_method(tensor: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(tensor, *args, **kwargs)
