"""A cohort small enough to count by hand.

A tokenizer is a set of letters, and its only merges are `aa`, `bb`, ... for those letters. On a run of 2n
of one letter it therefore saves exactly n tokens or none.
"""

import csv
import json

import pytest

from lmaudit.tokenization.byte_level import bytes_to_unicode, serialize_bpe


class CohortBuilder:
    def __init__(self, directory):
        self.directory = directory
        self.suite = directory / "suite"
        self.suite.mkdir(parents=True)
        self.write_domain("one", ["a" * 40, "b" * 20, "c" * 10 + " " + "x" * 29])
        self.write_domain("two", ["a" * 10, "b" * 20, "c" * 60 + " é" + "x" * 7])

    def write_domain(self, name, texts):
        (self.suite / f"{name}.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in texts)
        )

    def write_tokenizer(self, name, letters, vocab_size=512, **changes):
        tokens = [bytes_to_unicode(bytes([byte])) for byte in range(256)] + [2 * letter for letter in letters]
        tokens += [f"unused{index}" for index in range(len(tokens), vocab_size)]
        vocab = {token: index for index, token in enumerate(tokens)}
        description = json.loads(serialize_bpe(vocab, [(letter, letter) for letter in letters], None))
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(description | changes))
        return name

    def write_table(self, name, rows):
        with (self.directory / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
        return self.directory / name

    def write_submissions(self, rows, *more_columns):
        path = self.write_table("submissions.csv", [("name", "author", "path", *more_columns), *rows])
        return [f"submissions='{path}'", f"suite='{self.suite}'"]

    def write_cohort(self):
        return [
            ("ada-small", "Ada", self.write_tokenizer("a.json", "a", 512)),
            ("ada-large", "ada ", self.write_tokenizer("abc.json", "abc", 2048)),
            ("bo", "Bo", self.write_tokenizer("b.json", "b", 512)),
            ("cy", "Cy", self.write_tokenizer("c.json", "c", 2048)),
        ]


@pytest.fixture
def cohort_builder(tmp_path):
    return CohortBuilder(tmp_path / "cohort")
