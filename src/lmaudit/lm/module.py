"""The LightningModule: training steps, and an evaluation with a checkpoint at each scheduled step."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import xxhash
from lightning.pytorch import LightningModule
from numpy.typing import NDArray
from torch import Tensor

from lmaudit.errors import UserError
from lmaudit.lm import cuda_graph
from lmaudit.lm.cost_model import RunCostModel
from lmaudit.lm.hardware import Hardware
from lmaudit.lm.history import (
    Evaluation,
    History,
    derive_budget_curve,
    find_best_evaluation,
    read_history,
    select_scheduled,
    write_history,
)
from lmaudit.lm.preemption import find_stop_path, is_stop_requested
from lmaudit.lm.scoring import compute_document_bits
from lmaudit.lm.train_state import TrainState
from lmaudit.lm.windows import ScoringWindows, TrainingWindows
from lmaudit.specs import RunSpec

# Reading the loss makes the host wait for a GPU, so it is read only at this interval.
LOG_INTERVAL_STEPS = 10
# A loss above this multiple of ln(vocab_size) counts as divergence.
DIVERGENCE_FACTOR = 4


class TrainingCallback(Protocol):
    """Receives training events on rank 0. `on_end` is called on every rank, also after an error."""

    def on_start(self, history: History) -> None: ...
    def on_step(self, step: int) -> None: ...
    def on_metrics(self, step: int, metrics: dict[str, float]) -> None: ...
    def on_evaluation(self, history: History, write_checkpoint: Callable[[Path], None]) -> None: ...
    def on_end(self) -> None: ...


@dataclass(frozen=True)
class TrainingJob:
    """Training from `resume_directory`, or from step 0, to `spec.protocol.steps`."""

    spec: RunSpec
    hardware: Hardware
    train: TrainingWindows
    val: ScoringWindows
    val_weights: NDArray[np.float64]
    """The factor of each document of `val` in a total score."""
    resume_directory: Path | None
    callback: TrainingCallback

    def list_shared_settings(self) -> dict[str, Any]:
        """Return, by name, all that the ranks of one run must have in common."""
        settings: dict[str, Any] = {"seed": self.spec.seed, "trainer.precision": self.hardware.precision}
        for group in (self.spec.model, self.spec.optimizer, self.spec.protocol):
            settings |= {f"{group.group}.{name}": value for name, value in group if name != "name"}
        # These directories are named by the hashes of the tokenizer and the text.
        for role, windows in (("lm_train", self.train), ("lm_val", self.val)):
            settings[f"the hash of the tokenizer and {role}"] = windows.text.directory.name
        settings["the hash of corpus.weights"] = xxhash.xxh3_64_hexdigest(self.val_weights.tobytes())
        return settings


class LanguageModel(LightningModule):
    """Allocates no weights until Lightning calls `configure_model`."""

    def __init__(self, job: TrainingJob, micro_batch_count: int, world_size: int) -> None:
        """Each rank processes its shard of a batch in `micro_batch_count` micro-batches."""
        super().__init__()
        self.job, self.micro_batch_count = job, micro_batch_count
        self.cost_model = RunCostModel(job.spec, job.train.text.vocab_size)
        is_small = job.spec.model.body_parameters <= cuda_graph.MAX_PARAMETERS
        # A CUDA graph holds the optimizer too, so it takes whole batches on one device, at a constant rate.
        is_capturable = is_small and micro_batch_count == world_size == 1 and not job.spec.optimizer.decays
        self.automatic_optimization = not (job.hardware.accelerator == "cuda" and is_capturable)
        self.history = read_history(job.resume_directory) if job.resume_directory else []
        self.step = self.history[-1].step if self.history else 0
        self.train_seconds = self.history[-1].train_seconds if self.history else 0.0

    def configure_model(self) -> None:
        spec, hardware, strategy = self.job.spec, self.job.hardware, self.trainer.strategy
        self._check_ranks_agree()
        if strategy.broadcast(self.step) != self.step:
            raise UserError(
                "Another job advanced this run while its ranks were starting. Run the command again."
            )
        self.train_state = TrainState(spec, self.cost_model.vocab_size, hardware.dtype, strategy.root_device)
        if self.job.resume_directory:
            self.train_state.load_checkpoint(self.job.resume_directory, self.step)
        self.graphed_step = None if self.automatic_optimization else cuda_graph.GraphedStep(self.train_state)
        self.sigterm_handler = signal.getsignal(signal.SIGTERM)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.train_state.optimizer

    def train_dataloader(self) -> Iterator[list[Tensor]]:
        shard = self._list_shard_indices()
        for step in range(self.step, self.job.spec.protocol.steps):
            batch = self.job.train.get_batch(step), self.job.train.draw_random_keys(step)
            for windows in np.array_split(shard, self.micro_batch_count):
                # DDP needs as many backward passes from each rank, so one with no window left repeats one.
                micro_batch = [
                    torch.from_numpy(part[windows if len(windows) else shard[:1]]) for part in batch
                ]
                yield (
                    [part.pin_memory() for part in micro_batch] if self.device.type == "cuda" else micro_batch
                )

    def on_train_start(self) -> None:
        # Lightning's SIGTERM handler would end the process with status 0, or hang in a broadcast.
        if signal.getsignal(signal.SIGTERM) != self.sigterm_handler:
            signal.signal(signal.SIGTERM, self.sigterm_handler)
        # That makes its SIGTERM broadcast, which synchronizes the GPU at each micro-batch, unnecessary.
        self.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        if self.trainer.is_global_zero:
            self.peak_flops = self.job.hardware.find_peak_flops() * self.trainer.world_size
            self.job.callback.on_start(self.history)
        self.loss = torch.zeros((), device=self.device)
        self.last_logged = (self.step, self.train_seconds)
        self.timer_start = time.perf_counter()

    def training_step(self, micro_batch: list[Tensor], batch_idx: int) -> Tensor | None:
        if self.graphed_step:
            self.loss += self.graphed_step(*micro_batch)
            return None
        # Lightning averages over micro-batches and ranks. Undoing that gives every token the same weight.
        loss: Tensor = self.train_state(*micro_batch) / self.cost_model.tokens_per_step
        if batch_idx % self.micro_batch_count >= len(self._list_shard_indices()):
            loss = 0 * loss
        self.loss += loss.detach()
        return loss * (self.micro_batch_count * self.trainer.world_size)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (batch_idx + 1) % self.micro_batch_count:
            return
        self.step += 1
        self.train_state.update_average()
        loss = self._sum_over_ranks(self.loss)
        self.train_state.recent_loss += torch.stack([loss, torch.ones_like(loss)])
        self.loss = torch.zeros_like(loss)
        protocol = self.job.spec.protocol
        is_evaluation_step = protocol.on_grid(self.step) or self.step in (
            protocol.steps,
            *protocol.also_steps,
        )
        if self.trainer.is_global_zero:
            self.job.callback.on_step(self.step)
        # An evaluation off the schedule saves a checkpoint, and is no part of this budget's result.
        is_stopping = self._poll_stop_request()
        is_evaluation_step |= is_stopping
        if is_evaluation_step or self.step % LOG_INTERVAL_STEPS == 0:
            self._log_metrics(float(loss))
            if is_evaluation_step:
                self._run_evaluation()
            self.timer_start = time.perf_counter()
        self.trainer.should_stop |= is_stopping

    def on_train_end(self) -> None:
        # Rank 0 publishes the result before it reaches this barrier.
        self.trainer.strategy.barrier()

    def teardown(self, stage: str) -> None:
        # The module is part of a reference cycle, which would keep the weights until a garbage collection.
        del self.train_state, self.graphed_step

    def _poll_stop_request(self) -> bool:
        """True on every rank if rank 0 has been asked to stop. Outside a scheduler, nothing is sent."""
        if find_stop_path() is None:
            return False
        return bool(
            self._sum_over_ranks(torch.tensor(int(self.trainer.is_global_zero and is_stop_requested())))
        )

    def _list_shard_indices(self) -> NDArray[np.int64]:
        """Return the indices of this rank's windows in a batch."""
        return np.arange(self.job.spec.batch_size)[self.global_rank :: self.trainer.world_size]

    def _check_ranks_agree(self) -> None:
        """Raise on every rank if any two were started with different settings or text."""
        if self.trainer.world_size == 1:
            return
        settings_by_rank: list[Any] = [None] * self.trainer.world_size
        local_settings = self.job.list_shared_settings() | {
            "the number of micro-batches": self.micro_batch_count
        }
        torch.distributed.all_gather_object(settings_by_rank, local_settings)
        for rank, settings in enumerate(settings_by_rank):
            if differences := [
                f"{name} is {value} on rank 0 and {settings.get(name)} on rank {rank}"
                for name, value in settings_by_rank[0].items()
                if settings.get(name) != value
            ]:
                raise UserError(
                    f"The ranks differ, so nothing was trained: {'; '.join(differences)}. "
                    "Start every rank with the same command and the same text."
                )

    def _log_metrics(self, loss: float) -> None:
        self.job.hardware.synchronize()
        self.train_seconds += time.perf_counter() - self.timer_start
        self._check_loss(loss)
        steps_per_second = (self.step - self.last_logged[0]) / (self.train_seconds - self.last_logged[1])
        self.last_logged = (self.step, self.train_seconds)
        if self.trainer.is_global_zero:
            metrics = {
                "train/loss": loss,
                "train/tokens_per_second": steps_per_second * self.cost_model.tokens_per_step,
                "train/mfu": steps_per_second * self.cost_model.flops_per_step / self.peak_flops,
            }
            self.job.callback.on_metrics(self.step, metrics)

    def _run_evaluation(self) -> None:
        train_state, protocol, world_size = self.train_state, self.job.spec.protocol, self.trainer.world_size
        bits = compute_document_bits(
            train_state.average,
            self.job.val,
            train_state.dtype,
            self.global_rank,
            world_size,
            train_state.output.use_triton,
        )
        bits = self._sum_over_ranks(torch.from_numpy(bits)).cpu().numpy()
        self._check_loss(bits.sum() * math.log(2) / self.job.val.scored_tokens)
        total, step_count = train_state.recent_loss.tolist()
        hardware = f"{world_size} x {self.job.hardware.name}".removeprefix("1 x ")
        self.history.append(
            Evaluation(
                self.step, bits, total / step_count, self.train_seconds, hardware, self.job.val_weights
            )
        )
        if protocol.on_grid(self.step):
            train_state.recent_loss.zero_()
            if find_best_evaluation(select_scheduled(self.history, protocol)).step == self.step:
                train_state.store_best_weights()
        if self.trainer.is_global_zero:
            self.job.callback.on_evaluation(self.history, self._write_checkpoint)
        self.trainer.should_stop = derive_budget_curve(self.history, protocol) is not None

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over ranks, without the barrier in Lightning's `reduce`."""
        if self.trainer.world_size > 1:
            values = values.to(self.device)
            torch.distributed.all_reduce(values)
        return values

    def _write_checkpoint(self, directory: Path) -> None:
        self.train_state.save_checkpoint(directory)
        write_history(directory, self.history)

    def _check_loss(self, nats_per_token: float) -> None:
        if not nats_per_token < DIVERGENCE_FACTOR * math.log(self.cost_model.vocab_size):
            optimizer = self.job.spec.optimizer
            loss = "NaN" if math.isnan(nats_per_token) else f"{nats_per_token:.3g} nats per token"
            raise UserError(
                f"Training diverged: the loss is {loss} at step {self.step}, so there is no result. "
                f"Lower optimizer.lr (now {optimizer.lr:g}) "
                f"or optimizer.embedding_lr (now {optimizer.embedding_lr:g})."
            )
