"""A vocabulary sweep under two budgets as one study, against its runs trained one by one with empty caches.

The defaults are a small part of the real thing: --steps 1000 50000, seven sizes and three seeds.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

from benchmarks.timing import run_lmaudit


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="what corpus=files reads; by default the built-in corpus")
    parser.add_argument("--steps", type=int, nargs=2, default=[20, 40], help="the shorter and longer budget")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 2048, 4096])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument(
        "--set", nargs="+", default=[], help="overrides for both sides, such as model.width=64"
    )
    args = parser.parse_args(argv)
    text = ["corpus=files", f"corpus.path={json.dumps(args.text, ensure_ascii=False)}"] if args.text else []
    common_overrides = [*text, *args.set, "logger=none", "json=true"]
    seeds = list(range(args.seeds))
    with tempfile.TemporaryDirectory() as directory:
        # Compiled kernels outlast an output_dir, so neither side is charged for them.
        run_lmaudit(
            "train", "tokenizer=raw", *common_overrides, "protocol.steps=1", f"output_dir='{directory}/warm'"
        )
        design = [f"study.grid.tokenizer.vocab_size={args.sizes}", f"study.seeds={seeds}"]
        budgets = zip(("paper", "converged"), args.steps, strict=True)
        levels = ",".join(f"{{protocol:{name},protocol.steps:{steps}}}" for name, steps in budgets)
        design.append(f"study.grid.protocol=[{levels}]")
        study = run_lmaudit(
            "study", "study=vocab_sweep", *design, *common_overrides, f"output_dir='{directory}/study'"
        )
        with Path(json.loads(study.output)["runs_csv"]).open(newline="") as file:
            runs = list(csv.DictReader(file))
        assert len(runs) == 2 * len(args.sizes) * args.seeds

        separate_costs, worst = [], 0.0
        for number, run in enumerate(runs):
            settings = {
                "tokenizer": "raw",
                "tokenizer.vocab_size": run["requested_vocab_size"],
                "tokenizer.fit_bytes": run["requested_fit_bytes"],
                "protocol.train_bytes": 1_500_000,
                "protocol.steps": run["steps"],
                "seed": run["seed"],
                "output_dir": f"'{directory}/{number}'",
            }
            separate_costs.append(
                run_lmaudit(
                    "train", *(f"{key}={value}" for key, value in settings.items()), *common_overrides
                )
            )
            worst = max(worst, abs(json.loads(separate_costs[-1].output)["lm_bpb"] - float(run["lm_bpb"])))
    seconds = sum(cost.seconds for cost in separate_costs)
    print(f"{len(runs)} runs: V = {args.sizes}, {args.steps[0]} and {args.steps[1]} steps, seeds {seeds}")
    print(f"one by one {seconds:.1f} s; as a study, report included, {study.seconds:.1f} s")
    step_ratio = sum(args.steps) / max(args.steps)
    print(f"{seconds / study.seconds:.2f}x, of which fewer steps explain {step_ratio:.2f}x")
    print(f"the largest difference in LM-BPB is {worst:.1e}")
    assert worst < 5e-4, "the two sides disagree"
