"""How Numba functions are compiled and cached, and a prefetch hint for their loops."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]

PREFETCH_DISTANCE = 12
"""The number of loop iterations that take about as long as one fetch from memory."""


def compile_kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile `function` when it is first called, keep the result on disk, and run it without the GIL.

    Loading a kernel that uses a NumPy reduction, such as `array.sum()`, imports SciPy, so loop instead.
    """
    dispatcher: Any = numba.njit(nogil=True, **options)(function)
    dispatcher._cache = _open_cache(function)
    return cast(Function, dispatcher)


class _RuntimeOnlyCache(FunctionCache):
    """Saves about 0.6 s of CPU time in each process that loads a kernel. Numba has no public equivalent."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first import all of its compiler, and SciPy. Compiled code needs only the runtime."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


def _open_cache(function: Callable[..., Any]) -> Any:
    """Numba tries NUMBA_CACHE_DIR and the package and home directories; then a temporary one is used."""
    with suppress(RuntimeError):
        return _RuntimeOnlyCache(function)
    with suppress(OSError, RuntimeError):
        directory = Path(tempfile.gettempdir(), f"lmaudit-numba-{os.getuid()}")
        directory.mkdir(0o700, exist_ok=True)
        # The cache is run as code, so nobody else may be able to write to it.
        if directory.lstat().st_uid == os.getuid() and not directory.lstat().st_mode & 0o022:
            cast(Any, numba.config).CACHE_DIR = str(directory)
            return _RuntimeOnlyCache(function)
    return NullCache()


def _define_prefetch(_context: Any, array: Any, row: Any) -> Any:
    """Start loading `array[row]` into the cache. It has no other effect, whatever `row` is."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(data.strides, 0))
        address = builder.gep(builder.bitcast(data.data, cgutils.voidptr_t), [offset])
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # For reading, to keep in every level of the cache, and data rather than code.
        builder.call(hint, [address, *map(cgutils.int32_t, (0, 3, 1))])

    return numba.void(array, numba.intp), emit_code


prefetch: Callable[[Any, Any], None] = cast(Any, intrinsic(_define_prefetch))
