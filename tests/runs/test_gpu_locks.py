from types import SimpleNamespace

import pytest
import torch

from lmaudit.lm.hardware import Hardware
from lmaudit.runs.execute import lock_gpus
from lmaudit.specs import TrainerSpec


@pytest.fixture
def lock_visible_gpus(monkeypatch, store):
    """Lock as a job that sees the GPUs `uuids` under the indices 0 and 1."""

    def lock(uuids, devices):
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=uuids[index])
        )
        return lock_gpus(
            Hardware("cuda", "32-true", tuple(range(devices)), 2), TrainerSpec(devices=devices), store
        )

    return lock


@pytest.mark.parametrize(("uuids", "expected"), [("cd", (0,)), ("bc", (1,)), ("ca", (0,))])
def test_job_takes_the_first_gpu_whose_uuid_is_not_locked(lock_visible_gpus, uuids, expected):
    with lock_visible_gpus("ab", 2), lock_visible_gpus(uuids, 1) as hardware:
        assert hardware.devices == expected
