import pytest
import torch
import torch.nn.functional as F

from lmaudit.lm import loss
from lmaudit.lm.loss import OutputLayer
from lmaudit.lm.sparsification import Sparsification, sparsify


def draw_random_keys(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, generator=generator)


def create_inputs(tokens, vocab_size):
    generator = torch.Generator().manual_seed(vocab_size)
    hidden = torch.randn(tokens, 32, generator=generator)
    embedding = torch.randn(vocab_size, 32, generator=generator) * 0.4
    return hidden, embedding, torch.randint(vocab_size, (tokens,), generator=generator)


def compute_gradients(hidden, embedding, targets, sparsification):
    inputs = [hidden.clone().requires_grad_(), embedding.clone().requires_grad_()]
    nats = OutputLayer().compute_total_nats(*inputs, targets, sparsification)
    nats.backward()
    return nats.detach().double(), *(tensor.grad.double() for tensor in inputs)


def compute_relative_error(actual, exact):
    return float((actual - exact).norm() / exact.norm())


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "CPU_BUFFER_BYTES", 1)


@pytest.mark.parametrize("vocab_size", [300, 2_000])
@pytest.mark.parametrize("sharpness", [0.0, 2.0, 6.0])
def test_sparsification_is_unbiased_with_bounded_variance(vocab_size, sharpness):
    p = (sharpness * torch.randn(vocab_size, generator=torch.Generator().manual_seed(1))).softmax(0)
    draws = sparsify(p.expand(4_000, -1), draw_random_keys(4_000), 16)

    variance = float((p * (1 / 16 - p)).clamp_min(0).sum())
    assert float((draws - p).square().sum(1).mean()) == pytest.approx(variance, rel=0.05)
    assert float((draws.mean(0) - p).square().sum()) < 3 * variance / len(draws)
    assert float((draws > 0).sum(1).float().mean()) < 16.1


@pytest.mark.parametrize(("tokens", "vocab_size"), [(1, 256), (300, 257), (400, 4_099)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 4e-2)])
def test_sparse_kernel_matches_dense_sparsification_in_float64(tokens, vocab_size, dtype, tolerance):
    hidden, embedding, targets = create_inputs(tokens, vocab_size)
    sparsification = Sparsification(16, draw_random_keys(tokens))
    dense = compute_gradients(hidden.double(), embedding.double(), targets, sparsification)
    sparse = compute_gradients(hidden.to(dtype), embedding, targets, sparsification)
    exact = compute_gradients(hidden.double(), embedding.double(), targets, None)

    assert compute_relative_error(sparse[0], exact[0]) < tolerance / 10
    for actual, expected, unsparsified in zip(sparse[1:], dense[1:], exact[1:], strict=True):
        assert (
            compute_relative_error(actual, expected)
            < tolerance
            < compute_relative_error(expected, unsparsified)
        )


def test_sparsified_gradients_average_to_exact_gradients():
    hidden, embedding, targets = create_inputs(20, 500)
    exact = [hidden.double().requires_grad_(), embedding.double().requires_grad_()]
    F.cross_entropy(exact[0] @ exact[1].T, targets, reduction="sum").backward()
    draws = [
        compute_gradients(hidden, embedding, targets, Sparsification(8, draw_random_keys(20, seed)))
        for seed in range(400)
    ]

    for index, expected in enumerate(exact, 1):
        tensor = torch.stack([draw[index] for draw in draws])
        assert (
            compute_relative_error(tensor.mean(0), expected.grad)
            < 1.5 * compute_relative_error(tensor[0], expected.grad) / 20
        )


def test_thread_count_is_preserved_and_does_not_affect_results():
    original_thread_count, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            # Integer inputs make the logits exact in any summation order.
            hidden, embedding, targets = create_inputs(300, 1_000)
            results.append(
                compute_gradients(
                    hidden.round(), embedding.round(), targets, Sparsification(16, draw_random_keys(300))
                )
            )
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(original_thread_count)
    assert all(map(torch.equal, *results, strict=True))


def test_nan_propagates_and_underflow_stays_finite():
    hidden, embedding, targets = create_inputs(50, 300)
    sparsification = Sparsification(16, draw_random_keys(50))
    assert all(
        tensor.isfinite().all()
        for tensor in compute_gradients(100 * hidden, embedding, targets, sparsification)
    )
    embedding[7, 0] = torch.nan
    assert compute_gradients(hidden, embedding, targets, sparsification)[0].isnan()
