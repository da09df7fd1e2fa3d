"""The parameter count, FLOPs, memory and disk space of a run, computed from its spec."""

from dataclasses import dataclass

from lmaudit.specs import RunSpec

FLOAT_BYTES = 4
LOSS_BUFFER_BYTES = 2**30
"""The GPU memory for the logits of a training step, or for all temporaries of an evaluation."""


@dataclass(frozen=True)
class RunCostModel:
    spec: RunSpec
    vocab_size: int

    @property
    def embedding_parameters(self) -> int:
        return self.spec.model.count_embedding_parameters(self.vocab_size)

    @property
    def parameters(self) -> int:
        return self.spec.model.body_parameters + self.embedding_parameters

    @property
    def tokens_per_step(self) -> int:
        return self.spec.batch_size * self.spec.context

    @property
    def flops_per_token(self) -> int:
        return self.spec.model.flops_per_token(self.vocab_size, self.spec.context)

    @property
    def flops_per_step(self) -> int:
        return self.tokens_per_step * self.flops_per_token

    @property
    def sparse_flops_per_step(self) -> int:
        """`flops_per_step` without the two backward products that the sparse CPU kernel replaces."""
        saved_flops = 4 * self.vocab_size * self.spec.model.width if self.spec.model.kept_types else 0
        return self.flops_per_step - saved_flops * self.tokens_per_step

    @property
    def _moment_count(self) -> int:
        second_moment_count = (
            self.embedding_parameters if self.spec.optimizer.kind == "muon" else self.parameters
        )
        return self.parameters + second_moment_count

    @property
    def state_bytes(self) -> int:
        """Bytes per device for weights, gradients, the average, working copies and optimizer moments."""
        return FLOAT_BYTES * (5 * self.parameters + self._moment_count)

    def count_window_bytes(self, element_bytes: int) -> int:
        """Return the size of the activations that one window saves for the backward pass."""
        model = self.spec.model
        activation_count = 14 * model.width + 4 * model.mlp_width
        return self.spec.context * model.layers * activation_count * element_bytes

    def choose_micro_batch_size(self, memory_bytes: int, element_bytes: int) -> int:
        """Return `trainer.micro_batch_size`, or the largest power of two within 80% of `memory_bytes`."""
        max_window_count = (
            0.8 * memory_bytes - self.state_bytes - LOSS_BUFFER_BYTES
        ) // self.count_window_bytes(element_bytes)
        power_of_two = 1 << (max(1, int(max_window_count)).bit_length() - 1)
        return min(self.spec.batch_size, self.spec.trainer.micro_batch_size or power_of_two)

    @property
    def disk_bytes(self) -> int:
        """Peak usage: one result, and two resume checkpoints while one replaces the other."""
        return FLOAT_BYTES * (self.parameters + 2 * (3 * self.parameters + self._moment_count))
