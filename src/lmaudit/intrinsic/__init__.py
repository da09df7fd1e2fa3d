"""Metrics that need no language model: token rates, n-gram code lengths and the MDL curve."""

from lmaudit.intrinsic.mdl import MdlAnalysis, analyse_mdl
from lmaudit.intrinsic.measurements import Measurements, measure_tokenizers
from lmaudit.intrinsic.metrics import Metrics
from lmaudit.intrinsic.ngram_baselines import CodeLengths, measure_code_lengths
from lmaudit.specs.intrinsic import IntrinsicSpec

__all__ = [
    "CodeLengths",
    "IntrinsicSpec",
    "MdlAnalysis",
    "Measurements",
    "Metrics",
    "analyse_mdl",
    "measure_code_lengths",
    "measure_tokenizers",
]
