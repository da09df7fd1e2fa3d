"""The `source=` setting of `check` and `export`."""

from hydra.core.global_hydra import GlobalHydra

from lmaudit.cli.job import Job
from lmaudit.corpus import Corpus
from lmaudit.errors import UserError
from lmaudit.specs import TokenizerSpec
from lmaudit.tokenization import BuiltTokenizer, build_tokenizer


def selects_tokenizer(job: Job) -> bool:
    return any(override.startswith(("tokenizer=", "tokenizer.source=")) for override in job.overrides)


def build_source_tokenizer(job: Job, source: str | None, corpus: Corpus) -> BuiltTokenizer:
    """Build `source`: a preset, a file, a directory or a Hub id. None takes the job's `tokenizer`."""
    if source is None:
        spec = job.parse_spec(TokenizerSpec)
    elif selects_tokenizer(job):
        raise UserError("source and tokenizer cannot be used together. Leave one out.")
    elif source in GlobalHydra.instance().config_loader().get_group_options(TokenizerSpec.group):
        spec = job.with_overrides([f"tokenizer={source}"]).parse_spec(TokenizerSpec)
    else:
        spec = TokenizerSpec.from_entry(source)
        if any(override.startswith("tokenizer.pattern=") for override in job.overrides):
            spec = spec.replace(pattern=job.config["tokenizer"]["pattern"])
    return build_tokenizer(spec, corpus, job.store)
