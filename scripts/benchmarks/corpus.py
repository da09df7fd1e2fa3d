"""`lmaudit corpus` beside `datasets`, each as a whole process.

`datasets` only loads, hashes and deduplicates. lmaudit also splits the text, stores the manifest and
looks for shared passages.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.texts import TEXT_HELP, iter_documents, take_megabytes, write_role
from benchmarks.timing import run_lmaudit, run_python
from lmaudit.specs.overrides import quote_value

DATASETS = """
import hashlib, sys, datasets
rows = datasets.load_dataset("json", data_files=sys.argv[1], split="train", cache_dir=sys.argv[2])
print(len({hashlib.sha256(text.encode()).digest() for batch in rows.iter(1000) for text in batch["text"]}))
"""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help=TEXT_HELP)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[15, 150])
    args = parser.parse_args(argv)
    run_python("-c", "import datasets, lmaudit.cli.corpus")  # Into the system's file cache.
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as temporary_path:
            text_bytes = write_role(
                Path(temporary_path), "text", take_megabytes(iter_documents(args.text), megabytes)
            )
            path, output_dir = f"{temporary_path}/text.jsonl", f"{temporary_path}/outputs"
            command = ["corpus", "corpus=files", f"corpus.path={quote_value(path)}", "json=true"]
            command.append(f"output_dir={quote_value(output_dir)}")
            lmaudit_cost, again = run_lmaudit(*command), run_lmaudit(*command)
            peer = run_python("-c", DATASETS, path, f"{temporary_path}/datasets")
        counts = json.loads(lmaudit_cost.output)
        if counts["documents_read"] - counts["duplicates"] != int(peer.output):
            sys.exit("The two sides count different documents.")
        costs = ", ".join(
            f"{name} {cost.seconds:.2f} s ({cost.peak_bytes / 1e6:.0f} MB)"
            for name, cost in (("lmaudit", lmaudit_cost), ("again", again), ("datasets", peer))
        )
        print(f"{text_bytes / 1e6:.0f} MB: {costs}: {peer.seconds / lmaudit_cost.seconds:.1f}x", flush=True)
