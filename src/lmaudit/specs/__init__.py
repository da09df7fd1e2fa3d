"""Frozen, validated recipes. Each setting is declared here once, with its default and its meaning.

The files in `conf/` are presets: they name only what differs from these defaults.
"""

from lmaudit.specs.base import CONF_DIR, Spec
from lmaudit.specs.corpus import ROLES, CorpusSpec, Role
from lmaudit.specs.run import LoggerSpec, ModelSpec, OptimizerSpec, ProtocolSpec, RunSpec, TrainerSpec
from lmaudit.specs.study import StudySpec
from lmaudit.specs.tokenizer import TokenizerSpec

__all__ = [
    "CONF_DIR",
    "ROLES",
    "CorpusSpec",
    "LoggerSpec",
    "ModelSpec",
    "OptimizerSpec",
    "ProtocolSpec",
    "Role",
    "RunSpec",
    "Spec",
    "StudySpec",
    "TokenizerSpec",
    "TrainerSpec",
]
