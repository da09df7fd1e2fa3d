"""`lmaudit intrinsic` beside tokenizers 0.23 with tokenization-scorer, each as a whole process.

Both sides start from one tokenizer.json and the same JSON Lines files, and must agree. lmaudit's output
directory starts empty, and it computes its other metrics too. The case `scorer` measures all the text, for
TPB and Rényi efficiency. The case `codes` splits it as a corpus is split, and adds unigram and bigram BPB.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

from benchmarks.texts import TEXT_HELP, build_presplit_overrides, iter_documents, take_megabytes, write_role
from benchmarks.timing import run_lmaudit, run_peer, time_interleaved
from lmaudit.specs.overrides import quote_value
from lmaudit.store import remove

CASES = {"scorer": {"tok_val": 1.0}, "codes": {"tok_val": 1 / 13, "tok_fit": 6 / 13, "lm_train": 6 / 13}}
PEER = """
import json, math, sys
from collections import Counter
from pathlib import Path
import tokenization_scorer, tokenizers

assert tokenizers.__version__.startswith("0.23"), "--peer-python needs tokenizers 0.23"
tokenizer, directory = tokenizers.Tokenizer.from_file(sys.argv[1]), Path(sys.argv[2])
V = tokenizer.get_vocab_size()

def encode(role):
    texts = [json.loads(line)["text"] for line in open(directory / f"{role}.jsonl", "rb")]
    batch = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return [encoding.ids for encoding in batch], sum(len(text.encode()) for text in texts)

def count_items(rows):
    counts = Counter()
    for row in rows:
        counts.update(row)
    return counts

held, size = encode("tok_val")
text = "\\n".join(" ".join(map(str, ids)) for ids in held)
result = {"tpb": sum(map(len, held)) / size, "renyi_efficiency": tokenization_scorer.score(text, power=2.5)}
if (directory / "lm_train.jsonl").exists():
    counts = count_items(encode("tok_fit")[0])
    total = counts.total() + V / 2
    bits = -sum(n * math.log2((counts[w] + 0.5) / total) for w, n in count_items(held).items())
    result["unigram_bpb"] = bits / size
    pairs = count_items(zip([V, *ids], ids) for ids in encode("lm_train")[0])
    kinds, followers, contexts = Counter(pairs.values()), Counter(), Counter()
    totals, discount = Counter(), kinds[1] / (kinds[1] + 2 * kinds[2])
    for (v, w), n in pairs.items():
        totals[v] += n
        followers[v] += 1
        contexts[w] += 1
    bits = 0
    for (v, w), n in count_items(zip([V, *ids], ids) for ids in held).items():
        p = (contexts[w] + 0.5) / (len(pairs) + V / 2)
        if totals[v]:
            p = (max(pairs[v, w] - discount, 0) + discount * followers[v] * p) / totals[v]
        bits -= n * math.log2(p)
    result["bigram_bpb"] = bits / size
print(json.dumps(result))
"""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help=TEXT_HELP)
    parser.add_argument(
        "--cases", nargs="+", default=["scorer:12", "codes:12", "scorer:50"], metavar="CASE:MB"
    )
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as temporary_path:
        sample = Path(temporary_path, "sample")
        write_role(sample, "tok_fit", take_megabytes(iter_documents(args.text), 6))
        tokenizer = json.loads(
            run_lmaudit("fit", *build_presplit_overrides(sample, Path(temporary_path, "fitted"))).output
        )["path"]
        # A small case first brings both sides' libraries into the system's file cache.
        for number, case in enumerate(["codes:0.5", *args.cases]):
            name, megabytes = case.split(":")
            directory, texts = Path(temporary_path, str(number)), iter_documents(args.text)
            sizes = {
                role: write_role(directory, role, take_megabytes(texts, fraction * float(megabytes)))
                for role, fraction in CASES[name].items()
            }
            lmaudit_time, peer = _compare_timings(directory, tokenizer, sizes.get("tok_fit"), args.rounds)
            if number:
                size = f"{sum(sizes.values()) / 1e6:.0f} MB"
                print(
                    f"{name}, {size}: lmaudit {lmaudit_time:.2f} s, "
                    f"peer {peer:.2f} s: {peer / lmaudit_time:.1f}x",
                    flush=True,
                )


def _compare_timings(directory: Path, tokenizer: str, fit_bytes: int | None, rounds: int) -> list[float]:
    output_dir, printed = directory.with_suffix(".outputs"), {}
    settings = [f"tokenizers=[{quote_value(tokenizer)}]", f"tokenizer.fit_bytes={fit_bytes or 'null'}"]

    def measure_with_lmaudit() -> None:
        remove(output_dir)
        printed["ours"] = run_lmaudit(
            "intrinsic", *build_presplit_overrides(directory, output_dir), *settings
        ).output

    def measure_with_peer() -> None:
        printed["peer"] = run_peer(PEER, tokenizer, directory).output

    seconds = time_interleaved({"ours": measure_with_lmaudit, "peer": measure_with_peer}, rounds, warm_up=0)
    lmaudit_metrics, peer_metrics = map(json.loads, printed.values())
    if differing := [
        name for name, value in peer_metrics.items() if not math.isclose(lmaudit_metrics[name], value)
    ]:
        sys.exit(f"The two sides disagree on {', '.join(differing)}.")
    return list(seconds.values())
