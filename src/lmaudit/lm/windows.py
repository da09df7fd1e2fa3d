"""Split encoded text into windows for training and for scoring."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lmaudit.tokenization import Encoded
from lmaudit.tokenization.code_length import compute_unigram_bits

Indices = NDArray[np.int64]


class TrainingWindows:
    """Computes the batch of any step from `seed` and the step's index alone.

    Each epoch uses byte positions `stride_bytes` apart, with a new random offset and order. A window starts
    at the token that contains its position, so all tokenizers train on the same passages in the same order.
    Windows cross document boundaries, and wrap around at the end of the text.
    """

    def __init__(
        self,
        text: Encoded,
        context: int,
        batch_size: int,
        stride_bytes: int,
        seed: int,
        encode_epoch: Callable[[int], Encoded] | None = None,
    ) -> None:
        """Under stochastic segmentation, `encode_epoch` returns each epoch's ids; `text` is the first's."""
        self._encode_epoch, self._cached_text = encode_epoch, (0, text)
        self.text, self.context, self.batch_size = text, context, batch_size
        self.stride_bytes, self.seed = stride_bytes, seed
        self.windows_per_epoch = -(-text.text_bytes // stride_bytes)
        self._cached_epoch: tuple[int, Indices] = (-1, np.empty(0, np.int64))

    def get_byte_positions(self, step: int) -> Indices:
        """Return the byte position of each window of `step`, which counts from 0."""
        epochs, indices = np.divmod(
            step * self.batch_size + np.arange(self.batch_size), self.windows_per_epoch
        )
        return np.concatenate(
            [self._get_epoch_positions(int(epoch))[indices[epochs == epoch]] for epoch in np.unique(epochs)]
        )

    def get_batch(self, step: int) -> Indices:
        """Return the token ids of `step`, with shape (batch_size, context + 1)."""
        positions, batches = self.get_byte_positions(step), []
        epochs = (step * self.batch_size + np.arange(self.batch_size)) // self.windows_per_epoch
        for epoch in np.unique(epochs).tolist():
            text = self._get_epoch_text(epoch)
            starts = text.find_token_indices(positions[epochs == epoch])
            batches.append(text.ids[(starts[:, None] + np.arange(self.context + 1)) % len(text.ids)])
        return np.concatenate(batches, dtype=np.int64)

    def _get_epoch_text(self, epoch: int) -> Encoded:
        if self._encode_epoch and self._cached_text[0] != epoch:
            self._cached_text = (epoch, self._encode_epoch(epoch))
        return self._cached_text[1]

    def draw_random_keys(self, step: int) -> NDArray[np.int32]:
        """Return the `Sparsification.keys` of `step`, with shape (batch_size, context)."""
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(3, step)))
        return rng.integers(-(2**31), 2**31, (self.batch_size, self.context), np.int32)

    def _get_epoch_positions(self, epoch: int) -> Indices:
        if self._cached_epoch[0] != epoch:
            rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(2, epoch)))
            positions = rng.integers(self.stride_bytes) + self.stride_bytes * rng.permutation(
                self.windows_per_epoch
            )
            self._cached_epoch = (epoch, positions % self.text.text_bytes)
        return self._cached_epoch[1]


@dataclass(frozen=True)
class ScoringWindows:
    """Disjoint windows of context + 1 tokens. A document's last window can be shorter."""

    text: Encoded
    document_count: int
    document_indices: Indices
    """For each window, its document. `start` and `length` are in tokens."""
    start: Indices
    length: Indices

    @classmethod
    def from_text(cls, text: Encoded, context: int, document_count: int | None = None) -> ScoringWindows:
        """Return the windows of the first `document_count` documents of `text`; of all if it is None."""
        offsets = np.asarray(text.offsets[: None if document_count is None else document_count + 1], np.int64)
        counts = -(-np.diff(offsets) // (context + 1))
        document = np.repeat(np.arange(len(counts)), counts)
        index_in_document = np.arange(len(document)) - (np.cumsum(counts) - counts)[document]
        start = offsets[document] + index_in_document * (context + 1)
        return cls(text, len(counts), document, start, np.minimum(context + 1, offsets[document + 1] - start))

    @property
    def scored_tokens(self) -> int:
        """The number of predicted tokens, which excludes each window's first."""
        return int((self.length - 1).sum())

    def split_batches(self, token_count: int) -> list[Indices]:
        """Return batches of indices of windows of similar length, with about `token_count` tokens each."""
        order = np.argsort(-self.length, kind="stable")[: np.count_nonzero(self.length > 1)]
        groups = []
        while len(order):
            size = max(1, token_count // (self.length[order[0]] - 1))
            groups.append(order[:size])
            order = order[size:]
        return groups

    def pad_windows(self, windows: Indices) -> tuple[Indices, NDArray[np.bool_]]:
        """Return the right-padded ids of `windows`, and a mask of the non-padding targets `ids[:, 1:]`."""
        length = self.length[windows, None]
        indices = np.arange(length.max())
        ids = self.text.ids[self.start[windows, None] + np.minimum(indices, length - 1)]
        return np.asarray(ids, np.int64), indices[1:] < length

    def compute_first_token_bits(self, train_counts: Indices) -> NDArray[np.float64]:
        """Return each document's bits for its windows' first tokens, under `train_counts` plus one half."""
        bits = compute_unigram_bits(train_counts)[self.text.ids[self.start]]
        return np.bincount(self.document_indices, bits, self.document_count).astype(np.float64)
