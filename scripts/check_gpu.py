"""Check a GPU's results against the CPU's, then time every model size on it.

    python scripts/check_gpu.py [--models tiny 27M] [--accelerator cpu]

It goes through the real training path on the built-in corpus, and exits non-zero if a check fails. It is
sized for ten minutes on an H100. The 544M model needs 25 GB of temporary files.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace

from lmaudit.errors import UserError
from lmaudit.lm.hardware import find_hardware
from lmaudit.lm.scoring import score_checkpoint
from lmaudit.runs import plan_run, run
from lmaudit.specs import ModelSpec, RunSpec, TrainerSpec
from lmaudit.store import Store

SCORING_TOLERANCE_BPB = 5e-4
TRAINING_TOLERANCE_BPB = {"32-true": 2e-3, "bf16-mixed": 1e-2}
# Updates before the clock starts, which hold the compilation, and updates on the clock.
UPDATES = {"tiny": (20, 300), "small": (20, 300), "27M": (10, 100), "544M": (2, 5)}
BASE = RunSpec().replace(corpus={"bytes": {"lm_val": 50_000}})


def check_results(accelerator: str, store: Store) -> bool:
    spec = BASE.replace(tokenizer={"vocab_size": 1_001}, protocol={"steps": 60})
    cpu = TrainerSpec(accelerator="cpu", precision="32-true")
    reference = run(spec.replace(trainer=cpu), Store(store.root / "cpu"))
    float64 = replace(find_hardware(cpu), precision="64-true")
    passed = True
    for precision, tolerance in TRAINING_TOLERANCE_BPB.items():
        record = run(spec.replace(trainer={"accelerator": accelerator, "precision": precision}), store)
        windows = plan_run(record.spec, store).val_windows
        exact = score_checkpoint(record.checkpoint, spec, windows, float64).sum() / record.val_bytes
        for what, other, limit in [
            ("scoring, against float64", exact, SCORING_TOLERANCE_BPB),
            ("training, against fp32 on the CPU", reference.lm_bpb, tolerance),
        ]:
            gap = abs(record.lm_bpb - other)
            passed &= bool(gap < limit)
            print(
                f"{'ok' if gap < limit else 'FAILED':<7}{precision} {what}: {gap:.1e} BPB, limit {limit:.0e}"
            )
    return passed


def time_model(name: str, accelerator: str, store: Store) -> None:
    warm, timed = UPDATES[name]
    spec = BASE.replace(
        model=ModelSpec.preset(name),
        tokenizer={"pattern": None, "vocab_size": 32_768 if name == "544M" else 16_384},
        protocol={"steps": warm + timed, "eval_every": warm + timed, "also_steps": [warm]},
        trainer={"accelerator": accelerator},
    )
    size, record = plan_run(spec, store).cost_model, run(spec, store)
    start = run(spec.replace(protocol={"steps": warm}), store).curve[-1].train_seconds
    seconds = (record.curve[-1].train_seconds - start) / timed
    mfu = size.flops_per_step / seconds / find_hardware(spec.trainer).find_peak_flops()
    print(
        f"{name:<6}{size.tokens_per_step / seconds:>12,.0f} tokens/s, {1e3 * seconds:,.1f} ms an update, "
        f"MFU {mfu:.1%}, {record.precision}; {start:.0f} s to warm up"
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="*", choices=UPDATES, default=list(UPDATES))
    parser.add_argument("--accelerator", default="cuda")
    args = parser.parse_args()
    start = time.perf_counter()
    try:
        print(find_hardware(TrainerSpec.parse({"accelerator": args.accelerator})).name)
        with tempfile.TemporaryDirectory() as folder:
            passed = check_results(args.accelerator, Store(folder))
            for name in args.models:
                time_model(name, args.accelerator, Store(folder))
    except UserError as error:
        sys.exit(str(error))
    print(f"Done in {time.perf_counter() - start:.0f} s")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
