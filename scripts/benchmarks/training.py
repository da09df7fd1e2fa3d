"""Training time to the final LM-BPB of a tuned nanoGPT setup.

The baseline is compiled, in the precision that lmaudit picks here, and is charged its median step times its
number of steps, so neither its compilation nor a busy moment counts. It gets lmaudit's malloc settings too.
lmaudit runs as a command with no Numba cache, and is charged all training, compilation included, up to the
first evaluation that is as good.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks import nanogpt
from benchmarks.timing import run_lmaudit
from lmaudit.lm.hardware import find_hardware, keep_freed_memory
from lmaudit.runs import plan_run
from lmaudit.specs import CorpusSpec, RunSpec
from lmaudit.store import Store


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file or directory; the built-in corpus by default")
    parser.add_argument("--lr", type=float, nargs="+", default=[2e-3, 4e-3, 8e-3], help="the best counts")
    parser.add_argument("--steps", type=int, default=1_000, help="of the baseline")
    args = parser.parse_args(argv)
    spec = RunSpec().replace(protocol={"steps": args.steps})
    text = [f"corpus.path='{args.text}'", "corpus=files"] if args.text else []
    if args.text:
        spec = spec.replace(corpus=CorpusSpec.preset("files", path=str(args.text)))
    hardware = find_hardware(spec.trainer)
    keep_freed_memory()
    print(f"{hardware.name}, {hardware.precision}")
    with tempfile.TemporaryDirectory() as temporary_path:
        plan = plan_run(spec, Store(temporary_path))
        baselines = {}
        for lr in args.lr:
            lm_bpb, seconds = nanogpt.train(plan, hardware, lr)
            baselines[lr] = lm_bpb, statistics.median(seconds) * len(seconds)
            print(f"baseline at lr {lr:g}: {lm_bpb:.4f} BPB in {baselines[lr][1]:.0f} s", flush=True)
        best = min(baselines, key=baselines.__getitem__)
        if best in (min(args.lr), max(args.lr)):
            print("The best rate is at an end of --lr, so the baseline may be undertuned.")
        goal, peer_time = baselines[best]

        command = ["train", *text, f"output_dir='{temporary_path}'", "logger=none", "json=true"]
        command.append(f"protocol.eval_every={max(1, args.steps // 40)}")
        for tenths in range(4, 11, 2):
            budget = f"protocol.steps={args.steps * tenths // 10}"
            result = run_lmaudit(*command, budget, env={"NUMBA_CACHE_DIR": f"{temporary_path}/numba"})
            if point := next(
                (point for point in json.loads(result.output)["curve"] if point["lm_bpb"] <= goal), None
            ):
                lmaudit_time = point["train_seconds"]
                reached = f"{point['lm_bpb']:.4f} BPB after {point['step']:,} steps"
                print(f"lmaudit: {reached}, {lmaudit_time:.0f} s: {peer_time / lmaudit_time:.1f}x as fast")
                return
        print("lmaudit did not get there in as many steps.")
