"""The only access to the `test` text. Only the final test may import this module."""

from dataclasses import replace
from functools import reduce

from lmaudit.corpus.load import Corpus, remove_documents
from lmaudit.corpus.partition import Partition


def open_test(corpus: Corpus) -> Partition:
    """Return the `test` role of `corpus`, with the filters of `Corpus.without` applied."""
    test = reduce(remove_documents, corpus._filters, corpus._partitions["test"])
    replace(corpus, _partitions={"test": test}).require("test")
    return test
