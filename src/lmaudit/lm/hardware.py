"""Select the accelerator, devices and precision of a run on this machine."""

import ctypes
import platform
import re
import time
from dataclasses import dataclass

import torch

from lmaudit.errors import UserError
from lmaudit.specs import TrainerSpec

DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "64-true": torch.float64}
# Other processes use host memory too, and larger micro-batches are no faster on a CPU.
HOST_MEMORY_BYTES = 8 * 2**30
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
TRIM_THRESHOLD_BYTES = 2**29
# Dense bf16 FLOP/s from NVIDIA's data sheets, by the first key that occurs in the device name.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    """`cpu`, `cuda` or `mps`."""
    precision: str
    devices: tuple[int, ...]
    """The device indices to train on, in each node."""
    device_count: int
    """The number of devices that torch can see."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of matrix products. Weights, optimizer state and sums of bits use at least fp32."""
        return DTYPES[self.precision]

    @property
    def device(self) -> torch.device:
        """On CUDA this is the current GPU, which Lightning sets for each rank."""
        return torch.device(self.accelerator)

    @property
    def name(self) -> str:
        if self.accelerator == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} {self.accelerator.upper()}, {torch.get_num_threads()} threads"

    @property
    def memory_bytes(self) -> int:
        if self.accelerator == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return HOST_MEMORY_BYTES

    def list_gpu_uuids(self) -> list[str]:
        """Return the UUID of each visible CUDA device. Unlike its index, it is the same in every process."""
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(self.device_count)]

    def synchronize(self) -> None:
        if self.accelerator != "cpu":
            torch.accelerator.synchronize()

    def measure_flops(self) -> float:
        """Return the best FLOP/s of a large matrix product on one device, timed for 0.2 s."""
        size = 4096 if self.accelerator == "cuda" else 768
        matrix = torch.rand(size, size, dtype=self.dtype, device=self.device)
        product = torch.empty_like(matrix)
        durations: list[float] = []
        while len(durations) < 3 or sum(durations[1:]) < 0.2:
            start = time.perf_counter()
            torch.mm(matrix, matrix, out=product)
            self.synchronize()
            durations.append(time.perf_counter() - start)
        return 2 * size**3 / min(durations)

    def find_peak_flops(self) -> float:
        """Return the denominator of MFU: the rate in `PEAK_FLOPS` if there is one, else the measured rate."""
        # A MIG slice has its card's name and a fraction of its rate.
        matches = (
            flops
            for model_name, flops in PEAK_FLOPS.items()
            if re.search(rf"\b{model_name}\b(?!.*MIG)", self.name)
        )
        return (next(matches, None) if self.dtype == torch.bfloat16 else None) or self.measure_flops()


def find_hardware(spec: TrainerSpec) -> Hardware:
    gpu_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    accelerator = {
        "auto": "cuda" if gpu_counts["cuda"] else "cpu",
        "gpu": "mps" if gpu_counts["mps"] else "cuda",
    }.get(spec.accelerator, spec.accelerator)
    device_count = gpu_counts.get(accelerator, 1)
    count = device_count if spec.devices == "auto" else spec.devices
    devices = tuple(range(count)) if isinstance(count, int) else tuple(count)
    if accelerator != "cpu" and (not device_count or max(devices) >= device_count):
        raise UserError(
            f"trainer.accelerator={spec.accelerator} trainer.devices={spec.devices} is not available: "
            f"torch sees {device_count} {accelerator.upper()} devices. "
            "Lower trainer.devices, or set trainer.accelerator=cpu."
        )
    precision = spec.precision
    if precision == "auto":
        precision = "bf16-mixed" if _has_native_bf16(accelerator) else "32-true"
    return Hardware(accelerator, precision, devices, device_count)


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the system: page faults would take 20% of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # glibc < 2.35 rejects this M_MMAP_THRESHOLD, and M_TRIM_THRESHOLD alone would mmap every tensor.
        if mallopt(M_MMAP_THRESHOLD, TRIM_THRESHOLD_BYTES // 2):
            mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)


def _has_native_bf16(accelerator: str) -> bool:
    if accelerator == "cuda":
        return torch.cuda.get_device_capability()[0] >= 8
    if accelerator != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # oneDNN also reports support on plain AVX-512, where emulated bf16 is slower than fp32.
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not is_emulated
