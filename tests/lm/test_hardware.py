import pytest
import torch

from lmaudit.lm.hardware import Hardware

MEASURED_FLOPS = 1e12


@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", "bf16-mixed", 312e12),
        ("NVIDIA H100 PCIe", "bf16-mixed", 756e12),
        ("NVIDIA H100 80GB HBM3", "bf16-mixed", 989e12),
        ("NVIDIA H100 80GB HBM3", "32-true", MEASURED_FLOPS),
        ("NVIDIA RTX A1000", "bf16-mixed", MEASURED_FLOPS),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16-mixed", MEASURED_FLOPS),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "bf16-mixed", MEASURED_FLOPS),
    ],
)
def test_data_sheet_rate_applies_only_to_a_whole_listed_gpu(monkeypatch, name, precision, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(Hardware, "measure_flops", lambda _: MEASURED_FLOPS)
    assert Hardware("cuda", precision, (0,), 1).find_peak_flops() == expected
