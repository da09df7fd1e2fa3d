"""The fraction of the default run that goes to anything but training steps.

The tokenizer is fitted beforehand. Lightning's cost within a step is bounded from above by the whole
step of a model that does next to no arithmetic.
"""

import argparse
import json
import tempfile

from benchmarks.timing import run_lmaudit

QUIET_WANDB = {f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")}
NO_MODEL = ["model.width=2", "model.heads=1", "model.layers=1", "model.mlp_width=1", "model.context=2"]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for the run, such as protocol=quick")
    overrides = parser.parse_args(argv).overrides
    with tempfile.TemporaryDirectory() as temporary_path:
        command = ["train", f"output_dir='{temporary_path}'", "json=true", "logger.mode=offline"]
        run_lmaudit(*command, *overrides, "protocol.steps=1", "protocol.eval_bytes=1", env=QUIET_WANDB)
        idle = [*NO_MODEL, "tokenizer=bytes", "protocol.steps=500", "protocol.eval_every=500"]
        last = json.loads(run_lmaudit(*command, *idle, env=QUIET_WANDB).output)["curve"][-1]
        step_seconds = last["train_seconds"] / last["step"]
        cost = run_lmaudit(*command, *overrides, env=QUIET_WANDB)
    record = json.loads(cost.output)
    last = record["curve"][-1]
    outside, loop = cost.seconds - last["train_seconds"], step_seconds * last["step"]
    print(f"{record['hardware']}, {record['precision']}: {record['lm_bpb']:.4f} BPB in {cost.seconds:.0f} s")
    print(f"start-up, evaluation, checkpoints and logging: {outside:.1f} s, {outside / cost.seconds:.1%}")
    print(f"Lightning's loop: at most {loop:.1f} s, {loop / cost.seconds:.1%}")
