"""`leaderboard`, `report`, and a cached `study`, `compare` and `train`, at one size and at ten times that.

Nothing is trained: the times are real, and the scores are made up.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.timing import Cost, run_lmaudit
lazy from benchmarks import made_up

Settings = dict[str, Any]
SMALL = {
    "model.width": 16,
    "model.heads": 2,
    "model.layers": 1,
    "protocol": "quick",
    "protocol.train_bytes": 200_000,
    "trainer.precision": "32-true",
    "tokenizer.fit_bytes": 200_000,
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="what corpus=files reads; by default the built-in corpus")
    parser.add_argument("--rows", type=int, default=10, help="of the smaller leaderboard")
    parser.add_argument("--runs", type=int, default=50, help="in the smaller store; a multiple of 10")
    parser.add_argument("--only", nargs="+", choices=["leaderboard", "study", "compare"])
    parser.add_argument("--keep", type=Path, help="work in this new directory, and leave it for profiling")
    args = parser.parse_args(argv)
    settings = SMALL | ({"corpus": "files", "corpus.path": args.text} if args.text else {})
    jobs = {"leaderboard": _time_leaderboard, "study": _time_study, "compare": _time_comparison}
    print("The runs are synthetic: their records hold synthetic losses. Times are of the processor.")
    with tempfile.TemporaryDirectory() as temporary_path:
        for name in args.only or jobs:
            size, unit = (args.rows, "rows") if name == "leaderboard" else (args.runs, "runs")
            root = args.keep or Path(temporary_path)
            small, large = (jobs[name](root / f"{name}-{n}", settings, n) for n in (size, 10 * size))
            for step, before in small.items():
                after = large[step]
                print(
                    f"{step:<22}{size} to {10 * size} {unit}: {before.cpu_seconds:4.1f} to "
                    f"{after.cpu_seconds:4.1f} s ({after.cpu_seconds / before.cpu_seconds:.1f}x), "
                    f"{before.peak_bytes / 1e6:.0f} to {after.peak_bytes / 1e6:.0f} MB"
                )


def _time_leaderboard(root: Path, settings: Settings, rows: int) -> dict[str, Cost]:
    _prepare_store("write_submissions", root, settings, rows)
    costs, board = _time_twice("leaderboard", root, {"submissions": str(root / "rows.csv")})
    assert sum(row["rank"] is not None for row in board["rows"]) == rows
    return costs


def _time_study(root: Path, settings: Settings, runs: int) -> dict[str, Cost]:
    """Two arms and five seeds, at as many vocabulary sizes as make up `runs`."""
    design = {
        "seeds": list(range(5)),
        "arms": {name: {"tokenizer": name} for name in ("raw", "gpt2")},
        "grid": {"tokenizer.vocab_size": [2048 - 16 * step for step in range(runs // 10)]},
        "analyses": {"gap": {"kind": "paired", "first": "raw", "second": "gpt2"}, "sizes": {"kind": "sweep"}},
    }
    _prepare_store("write_study", root, settings, design)
    (root / "conf" / "study").mkdir(parents=True)
    (root / "conf" / "study" / "wide.yaml").write_text(json.dumps(design))
    quiet = {"logger": "none"}
    costs, study_result = _time_twice(
        "study", root, {"study": "wide"} | settings | quiet, "--config-dir", root / "conf"
    )
    more, reported = _time_twice("report", root, quiet)
    scores = [
        sorted(condition["lm_bpb"] for condition in side["conditions"]) for side in (study_result, reported)
    ]
    assert scores[0] == scores[1], "study and report disagree"
    train, _ = _time_command("train", root, settings | quiet | {"tokenizer.vocab_size": 2048})
    return costs | more | {"one cached train": train}


def _time_comparison(root: Path, settings: Settings, runs: int) -> dict[str, Cost]:
    """Two tokenizers at five sizes, with as many replicates as make up `runs`."""
    question = {"tokenizers": ["gpt2", "raw"], "vocab_sizes": [1024, 896, 768, 640, 512]}
    question["replicates"] = runs // 10
    _prepare_store("write_comparison", root, settings, question)
    return _time_twice("compare", root, question | settings | {"logger": "none"})[0]


def _prepare_store(name: str, *arguments: object) -> None:
    """In another process, since a child's peak memory starts at that of its parent."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        executor.submit(_write_synthetic_store, name, *arguments).result()


def _write_synthetic_store(name: str, *arguments: object) -> None:
    getattr(made_up, name)(*arguments)


def _time_twice(
    name: str, root: Path, settings: Settings, *flags: object
) -> tuple[dict[str, Cost], Settings]:
    (first, result), (again, repeated) = (_time_command(name, root, settings, *flags) for _ in range(2))
    assert result == repeated, f"{name} gave another answer when repeated"
    assert not result.get("trained"), f"{name} trained"
    return {name: first, f"{name}, repeated": again}, result


def _time_command(name: str, root: Path, settings: Settings, *flags: object) -> tuple[Cost, Settings]:
    overrides = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
    cost = run_lmaudit(name, *flags, *overrides, f"output_dir='{root}'", "json=true")
    return cost, json.loads(cost.output)
