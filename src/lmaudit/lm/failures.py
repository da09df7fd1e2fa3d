"""Convert the exceptions of training that a user can fix into UserError."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed import DistNetworkError, DistStoreError
lazy from torch._dynamo.exc import BackendCompilerFailed, TritonUnavailableError
lazy from torch._inductor.exc import GPUTooOldForTriton, TritonMissing

from lmaudit.errors import UserError

# torch raises a plain RuntimeError when the CPU or MPS allocator fails, and Triton when it has no compiler.
ALLOCATOR_MESSAGES = ("can't allocate memory", "out of memory")
MISSING_COMPILER_MESSAGE = "Failed to find C compiler"


@contextmanager
def translate_errors(micro_batch_size: int) -> Iterator[None]:
    """Re-raise memory, compilation and rendezvous errors as a UserError that names the setting to change."""
    try:
        yield
    except (DistNetworkError, DistStoreError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"The ranks could not connect ({reason}). Check that every rank runs this command. "
            "MASTER_ADDR and MASTER_PORT select another address or port for rank 0."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if _is_out_of_memory(error):
            fix = f"Lower trainer.micro_batch_size (now {micro_batch_size}); the batch itself stays the same."
            if micro_batch_size == 1:
                fix = "trainer.micro_batch_size is already 1: choose a smaller model or tokenizer.vocab_size."
            raise UserError(f"Out of memory. {fix}") from None
        if _is_compilation_error(error):
            reason = str(getattr(error, "inner_exception", error)).partition("\n")[0]
            raise UserError(f"Compiling a kernel failed ({reason}). Set trainer.compile=false.") from None
        raise


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        message in str(error) for message in ALLOCATOR_MESSAGES
    )


def _is_compilation_error(error: Exception) -> bool:
    error_types = (BackendCompilerFailed, GPUTooOldForTriton, TritonMissing, TritonUnavailableError)
    return isinstance(error, error_types) or MISSING_COMPILER_MESSAGE in str(error)
