"""Run a TrainingJob under Lightning, on one device or several."""

import gc
import logging
import math
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lmaudit.errors import UserError
from lmaudit.lm.cluster_environment import LaunchedEnvironment
from lmaudit.lm.cost_model import RunCostModel
from lmaudit.lm.distributed import find_launched_ranks, find_main_endpoint
from lmaudit.lm.failures import translate_errors
from lmaudit.lm.module import LanguageModel, TrainingJob
from lmaudit.lm.spawn import spawn_ranks
from lmaudit.progress import log


def train(job: TrainingJob) -> None:
    """Run `job`. Spawn one process for each device, unless torchrun or srun has started the ranks."""
    spec, hardware = job.spec, job.hardware
    launched = find_launched_ranks()
    local_world_size = launched.local_world_size if launched else len(hardware.devices)
    world_size = launched.world_size if launched else local_world_size
    if spec.trainer.num_nodes > 1 and not launched:
        raise UserError(
            f"trainer.num_nodes={spec.trainer.num_nodes} needs one process for each device: "
            "start them with torchrun or srun."
        )
    if hardware.accelerator != "cpu" and local_world_size > hardware.device_count:
        raise UserError(
            f"All {local_world_size} ranks on this node must see all their GPUs, and this one sees "
            f"{hardware.device_count}. Start fewer ranks, or use --gres=gpu:N instead of --gpus-per-task."
        )
    if world_size > spec.batch_size:
        raise UserError(f"{world_size} devices exceed batch_size={spec.batch_size}. Lower trainer.devices.")
    cost_model = RunCostModel(spec, job.train.text.vocab_size)
    if cost_model.parameters > 1_000_000:
        # Lightning's objects form reference cycles, which would retain the memory of a sweep's earlier runs.
        gc.collect()
    max_windows = cost_model.choose_micro_batch_size(hardware.memory_bytes, hardware.dtype.itemsize)
    micro_batch_count = math.ceil(spec.batch_size / (world_size * max_windows))
    fit_model = partial(_fit_model, job, micro_batch_count, world_size, local_world_size)
    if launched:
        log.info("Connecting %d ranks through %s:%d", world_size, *find_main_endpoint())
    if launched or world_size == 1:
        fit_model()
    else:
        # Lightning's own launchers either repeat the whole command in each rank, or lose exception types.
        spawn_ranks(fit_model, world_size)


def _fit_model(job: TrainingJob, micro_batch_count: int, world_size: int, local_world_size: int) -> None:
    """Train as one rank, in this process."""
    hardware, launched = job.hardware, find_launched_ranks()
    micro_batch_size = math.ceil(job.spec.batch_size / (world_size * micro_batch_count))
    use_device_count = launched or hardware.accelerator == "cpu"
    with _silence_lightning(), _restore_keyboard_interrupt(), translate_errors(micro_batch_size):
        trainer = Trainer(
            accelerator=hardware.accelerator,
            devices=local_world_size if use_device_count else list(hardware.devices),
            num_nodes=math.ceil(world_size / local_world_size),
            strategy=DDPStrategy(gradient_as_bucket_view=True) if world_size > 1 else "auto",
            plugins=[LaunchedEnvironment(launched) if launched else LightningEnvironment()],
            # The model selects the dtype of each product itself, so that scoring needs no Trainer.
            precision="32-true",
            # The data loader ends at protocol.steps.
            max_epochs=1,
            accumulate_grad_batches=micro_batch_count,
            use_distributed_sampler=False,
            barebones=True,
        )
        try:
            trainer.fit(LanguageModel(job, micro_batch_count, world_size))
        finally:
            job.callback.on_end()


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Lightning's messages concern Trainer arguments that a user cannot change."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        yield


@contextmanager
def _restore_keyboard_interrupt() -> Iterator[None]:
    """Lightning converts KeyboardInterrupt to SystemExit, and leaves SIGINT ignored. Undo both."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None
