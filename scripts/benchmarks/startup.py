"""`--help`, a config error and a cached run, against the time to import Lightning."""

import argparse
import json
import tempfile

from benchmarks.timing import run_lmaudit, run_python, time_interleaved

TARGET = 1 / 3


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="what corpus=files reads; by default the built-in corpus")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    text = ["corpus=files", f"corpus.path={json.dumps(args.text, ensure_ascii=False)}"] if args.text else []
    with tempfile.TemporaryDirectory() as directory:
        # The default run but for its budget, which finding a finished run does not depend on.
        run = ["train", *text, "protocol.steps=1", "json=true", f"output_dir='{directory}'"]
        trained = json.loads(run_lmaudit(*run, "logger=none").output)

        def run_cached() -> None:
            assert json.loads(run_lmaudit(*run).output) == trained, "the cached run gave another answer"

        sides = {
            "import lightning": lambda: run_python("-c", "import lightning"),
            "--help": lambda: run_lmaudit("--help"),
            "train --help": lambda: run_lmaudit("train", "--help"),
            "a misspelt setting": lambda: run_lmaudit(*run, "protocol.stepz=5", status=1),
            "a bad value": lambda: run_lmaudit(*run, "model.heads=7", status=1),
            "a cached run": run_cached,
        }
        seconds = time_interleaved(sides, args.rounds)
    lightning = seconds.pop("import lightning")
    print(f"{'import lightning':<20}{lightning:5.2f} s; the target is under {TARGET:.2f} of that")
    for name, duration in seconds.items():
        print(
            f"{name:<20}{duration:5.2f} s, {duration / lightning:.2f}"
            f"{'' if duration < TARGET * lightning else ' MISSED'}"
        )
