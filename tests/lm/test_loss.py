import math

import pytest
import torch
import torch.nn.functional as F

from lmaudit.lm import loss
from lmaudit.lm.kernels.softmax import compute_target_nats
from lmaudit.lm.loss import OutputLayer


def create_inputs(tokens, vocab_size):
    generator = torch.Generator().manual_seed(tokens + vocab_size)
    hidden = torch.randn(tokens, 32, generator=generator, dtype=torch.float64)
    embedding = torch.randn(vocab_size, 32, generator=generator, dtype=torch.float64) * 0.4
    return hidden, embedding, torch.randint(vocab_size, (tokens,), generator=generator)


def compute_relative_error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "CPU_BUFFER_BYTES", 1)


@pytest.mark.parametrize(("tokens", "vocab_size"), [(1, 256), (300, 257), (512, 1024), (777, 4099)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_loss_and_gradients_match_float64(tokens, vocab_size, dtype, tolerance):
    hidden, embedding, targets = create_inputs(tokens, vocab_size)
    exact_inputs = [hidden.clone().requires_grad_(), embedding.clone().requires_grad_()]
    exact = F.cross_entropy(exact_inputs[0] @ exact_inputs[1].T, targets, reduction="sum")
    inputs = [hidden.to(dtype).requires_grad_(), embedding.float().requires_grad_()]
    actual = OutputLayer().compute_total_nats(*inputs, targets)
    (0.37 * exact).backward()
    (0.37 * actual).backward()

    assert compute_relative_error(actual.detach(), exact.detach()) < tolerance / 4
    for tensor, exact_tensor in zip(inputs, exact_inputs, strict=True):
        assert compute_relative_error(tensor.grad, exact_tensor.grad) < tolerance


def test_scoring_is_exact_when_target_probability_underflows():
    hidden, embedding, targets = create_inputs(200, 300)
    exact = F.cross_entropy(30 * hidden @ embedding.T, targets, reduction="none")
    assert exact.max() > 200
    assert (
        compute_relative_error(
            OutputLayer().compute_token_nats(30 * hidden.float(), embedding.float(), targets), exact
        )
        < 1e-6
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "vocab_size"), [(1, 256), (301, 257), (130, 50_257)])
def test_scoring_kernel_matches_float64_on_the_same_logits(tokens, vocab_size, dtype):
    hidden, embedding, targets = create_inputs(tokens, vocab_size)
    logits = (hidden @ embedding.T).to(dtype)
    exact = F.cross_entropy(logits.double(), targets, reduction="none")
    padded = F.pad(logits, (0, 3), value=50.0)
    assert float((compute_target_nats(padded, targets, vocab_size) - exact).abs().max()) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("invalid_value", [torch.nan, torch.inf])
def test_non_finite_logit_gives_non_finite_score(dtype, invalid_value):
    logits = torch.zeros(2, 300, dtype=dtype)
    logits[0, 5] = logits[1, 0] = invalid_value
    assert not compute_target_nats(logits, torch.zeros(2, dtype=torch.int64), 300).isfinite().any()


def test_float64_scoring_of_fp32_weights_stays_in_float64():
    hidden, embedding, targets = create_inputs(200, 300)
    exact = F.cross_entropy(hidden @ embedding.float().double().T, targets, reduction="none")
    assert (
        compute_relative_error(OutputLayer().compute_token_nats(hidden, embedding.float(), targets), exact)
        < 1e-12
    )


def test_largest_allocation_is_a_fraction_of_full_logits():
    hidden, embedding, targets = create_inputs(4096, 2048)
    with torch.profiler.profile(profile_memory=True) as profile:
        OutputLayer().compute_total_nats(
            hidden.float().requires_grad_(), embedding.float(), targets
        ).backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4096 * 2048 * 4 / 16


@pytest.mark.parametrize("probability", [0.5, 0.96, 0.996, 0.9996])
def test_bf16_gradient_of_a_confident_token_is_accurate(probability):
    # With one-hot embeddings, the hidden state is the logits and its gradient is theirs.
    logits = torch.zeros(1, 64, dtype=torch.bfloat16)
    logits[0, 3] = math.log(63 * probability / (1 - probability))
    expected = logits.double().softmax(1) - F.one_hot(torch.tensor([3]), 64)
    OutputLayer().compute_total_nats(logits.requires_grad_(), torch.eye(64), torch.tensor([3])).backward()
    assert float((logits.grad / expected - 1).abs().max()) < 0.008
