"""Measure each rebuilt tokenizer's evidence, and keep it in `measurements.csv`."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

import lmaudit
from backtesting.designs import DESIGNS, build_tokenizer_file
from backtesting.texts import CODE_LANGUAGES, MIXTURE_WEIGHTS, write_corpora
from lmaudit.corpus import Partition
from lmaudit.forecast.evidence import FEATURES, MAX_COUNTED_BYTES, Feature, measure_evidence

MEASUREMENTS_PATH = Path(__file__).with_name("measurements.csv")
COUNTED_BYTES = (1_500_000, 6_000_000, MAX_COUNTED_BYTES)

type Measurements = dict[tuple[str, str, int], dict[Feature, float]]
"""Rates per byte, by design, scored text and counted bytes."""


def read_measurements() -> Measurements:
    with MEASUREMENTS_PATH.open() as file:
        return {
            (row["design"], row["text"], int(row["counted_bytes"])): {
                name: float(row[name]) for name in FEATURES
            }
            for row in csv.DictReader(file)
        }


def measure_designs(names: Sequence[str], data_directory: Path, work_directory: Path) -> None:
    """Rebuild and measure the designs in `names`, or all if it is empty. Save after each one."""
    if not (work_directory / "fit-code").exists():
        write_corpora(data_directory, work_directory)
    measurements, store = read_measurements(), lmaudit.Store(work_directory / "outputs")
    for corpus_name, designs in DESIGNS.items():
        spec = lmaudit.CorpusSpec.preset("presplit", path=work_directory / corpus_name, domain_by="domain")
        corpus = lmaudit.load_corpus(spec, output_dir=store.root)
        training, validation = corpus.partition("lm_train"), corpus.partition("lm_val")
        for name in (name for name in designs if name in names or not names):
            print(f"Measuring {name}", flush=True)
            path = build_tokenizer_file(corpus_name, name, data_directory, work_directory)
            tokenizer = lmaudit.load_tokenizer(path)
            for size in COUNTED_BYTES:
                evidence = measure_evidence(tokenizer, training.sample(size, 0), validation, store)
                for text, weights in _list_scored_texts(corpus_name, validation):
                    coefficients = _compute_coefficients(validation, weights)
                    measurements[name, text, size] = {key: evidence[key] @ coefficients for key in FEATURES}
            _write_measurements(measurements)


def _list_scored_texts(corpus_name: str, validation: Partition) -> Iterator[tuple[str, Mapping[str, float]]]:
    """Yield each published evaluation text with the weights of its domains."""
    if corpus_name == "english":
        yield "english", {"english": 1}
        return
    yield "mixture", MIXTURE_WEIGHTS
    yield "code", dict.fromkeys(CODE_LANGUAGES, 1)
    yield "flores", {domain: 1 for domain in validation.domain_bytes if domain.startswith("flores-")}


def _compute_coefficients(validation: Partition, weights: Mapping[str, float]) -> np.ndarray:
    rates = {name: weight / validation.domain_bytes[name] for name, weight in weights.items()}
    return np.array([rates.get(domain, 0) for domain in validation.domains]) / sum(weights.values())


def _write_measurements(measurements: Measurements) -> None:
    with MEASUREMENTS_PATH.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["design", "text", "counted_bytes", *FEATURES])
        for key, rates in sorted(measurements.items()):
            writer.writerow([*key, *(f"{rates[name]:.6f}" for name in FEATURES)])
