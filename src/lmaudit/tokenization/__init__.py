"""Tokenizers, and text as token ids.

bpe/                          pretokenization, the BPE trainer, merge lists and their description length
kinds/                        one module for each `tokenizer.kind`, with its settings and its fit
custom/                       tokenizers written in Python
stochastic, sampling_kernels  BPE-dropout and unigram sampling, for training
sources, pretrained, formats/ a path or a Hub id -> files -> a Tokenizer
tokenizer, byte_level         the Tokenizer interface, and the `tokenizer.json` format
patterns, combining_marks     named and custom patterns; whether one splits words at combining marks
*_backend                     the libraries that encode
isolation, threads            limits on time and memory; interruptible native code
build, lossless               a spec -> a stored tokenizer; a corpus without lossy documents
provenance, leakage           the documents of a fit; whether a tokenizer was fitted on held-out text
round_trip, encoded           a partition -> verified ids, in memory or on disk
"""

from lmaudit.tokenization.bpe.merges import Merges, fit_merges
from lmaudit.tokenization.build import BuiltTokenizer, build_tokenizer, draw_fitting_sample, import_tokenizer
from lmaudit.tokenization.code_length import compute_unigram_bits
from lmaudit.tokenization.combining_marks import propose_marks_preset
from lmaudit.tokenization.encoded import Encoded, LossyError, encode
from lmaudit.tokenization.leakage import require_unseen
from lmaudit.tokenization.lossless import open_corpus
from lmaudit.tokenization.pretrained import load_tokenizer
from lmaudit.tokenization.round_trip import RoundTrip, RoundTripMismatch, round_trip
from lmaudit.tokenization.tokenizer import Tokenizer

__all__ = [
    "BuiltTokenizer",
    "Encoded",
    "LossyError",
    "Merges",
    "RoundTrip",
    "RoundTripMismatch",
    "Tokenizer",
    "build_tokenizer",
    "compute_unigram_bits",
    "draw_fitting_sample",
    "encode",
    "fit_merges",
    "import_tokenizer",
    "load_tokenizer",
    "open_corpus",
    "propose_marks_preset",
    "require_unseen",
    "round_trip",
]
