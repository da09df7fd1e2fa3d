import pytest
import torch
import torch.nn.functional as F

from lmaudit.lm import model as model_module
from lmaudit.lm.model import Decoder
from lmaudit.lm.optimizer import ADAM_BETAS, MUON_MOMENTUM, MuonAdamW
from lmaudit.specs import ModelSpec, OptimizerSpec

SPEC = ModelSpec(width=32, layers=2, mlp_width=48, heads=2)


def create_random_model():
    torch.manual_seed(0)
    model = Decoder(SPEC, 300, 16).double()
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    return model


def test_body_initialization_is_independent_of_vocab_size():
    def initialize_body(vocab_size, seed):
        model = Decoder(SPEC, vocab_size, 16)
        model.initialize(seed)
        return torch.cat([weight.flatten() for weight in model.blocks.parameters()])

    assert torch.equal(initialize_body(256, 0), initialize_body(5000, 0))
    assert not torch.equal(initialize_body(256, 0), initialize_body(256, 1))


@pytest.mark.parametrize(
    ("name", "vocab_size", "millions"),
    [("tiny", 16384, 2.5), ("small", 16384, 7.6), ("27M", 16384, 27.1), ("544M", 32768, 544.6)],
)
def test_parameter_counts(name, vocab_size, millions):
    spec = ModelSpec.preset(name)
    with torch.device("meta"):
        parameter_count = sum(
            weight.numel() for weight in Decoder(spec, vocab_size, spec.context).parameters()
        )
    assert parameter_count == spec.body_parameters + vocab_size * spec.width
    assert parameter_count / 1e6 == pytest.approx(millions, abs=0.1)


def test_attention_is_causal():
    model, ids = create_random_model(), torch.arange(16)[None]
    changed = ids.clone()
    changed[0, 9] = 200
    is_affected = (model(ids, torch.float64) - model(changed, torch.float64)).abs().amax(-1)[0] > 0
    assert is_affected.tolist() == [False] * 9 + [True] * 7


def test_cpu_kernels_match_torch_in_values_and_gradients(monkeypatch):
    def compute_outputs():
        model = create_random_model()
        hidden = model(torch.arange(48).view(3, 16), torch.float64)
        hidden.sin().sum().backward()
        return [hidden, *(weight.grad for weight in model.parameters())]

    actual = compute_outputs()
    monkeypatch.setattr(model_module, "PLAIN_ATTENTION_CONTEXT", 0)
    monkeypatch.setattr(model_module, "normalize", lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6))
    torch.testing.assert_close(actual, compute_outputs(), rtol=1e-9, atol=1e-9)


def test_optimizer_matches_torch_muon_and_adamw():
    actual, expected = create_random_model().float(), create_random_model().float()
    start = [weight.detach().clone() for weight in actual.parameters()]
    spec = OptimizerSpec(lr=0.01, embedding_lr=0.003, weight_decay=0.1, warmup_steps=0)
    matrices = [weight for weight in expected.blocks.parameters() if weight.ndim == 2]
    gains = {"params": [weight for weight in expected.parameters() if weight.ndim == 1], "weight_decay": 0}
    # At a quarter of the reference width, rates double.
    optimizers = [
        MuonAdamW(actual, spec, torch.float32),
        torch.optim.Muon(matrices, lr=0.02, weight_decay=0.1, momentum=MUON_MOMENTUM),
        torch.optim.AdamW(
            [{"params": [expected.embedding]}, gains], 0.006, ADAM_BETAS, 1e-10, weight_decay=0.1
        ),
    ]
    for _ in range(3):
        for first, second in zip(actual.parameters(), expected.parameters(), strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
    for (name, first), second, before in zip(
        actual.named_parameters(), expected.parameters(), start, strict=True
    ):
        # torch's Muon rounds to bf16.
        assert (first - second).norm() < (0.04 if "blocks" in name and first.ndim == 2 else 1e-4) * (
            second - before
        ).norm()
