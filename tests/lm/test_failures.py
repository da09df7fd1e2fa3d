import errno
import os
import signal
from functools import partial

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

from lmaudit.errors import UserError
from lmaudit.lm.failures import translate_errors
from lmaudit.lm.spawn import spawn_ranks


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), r"Lower trainer.micro_batch_size \(now 4\)"),
        (torch.OutOfMemoryError("CUDA"), r"Lower trainer.micro_batch_size \(now 4\)"),
        (BackendCompilerFailed(print, OSError("no g++\nmore"), None), r"\(no g\+\+\). Set trainer.compile"),
    ],
)
def test_fixable_error_names_the_setting(error, expected):
    with pytest.raises(UserError, match=expected), translate_errors(4):
        raise error


def test_cpu_allocation_failure_names_the_setting():
    with pytest.raises(UserError, match="already 1"), translate_errors(1):
        torch.empty(2**60, dtype=torch.uint8)


def test_error_that_quotes_a_type_name_is_not_translated():
    with pytest.raises(RuntimeError), translate_errors(4):
        raise RuntimeError("lmaudit.errors.UserError: MemoryError")


def test_error_of_a_spawned_rank_keeps_its_type_and_attributes(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        spawn_ranks(partial(os.stat, str(tmp_path / "missing")), 1)
    assert (raised.value.errno, raised.value.filename) == (errno.ENOENT, str(tmp_path / "missing"))


def test_killed_rank_is_reported():
    with pytest.raises(UserError, match=r"died .*SIGKILL"):
        spawn_ranks(partial(signal.raise_signal, signal.SIGKILL), 1)
