"""The 256 bytes, with no fit."""

from lmaudit.tokenization.bpe.merges import Merges
from lmaudit.tokenization.kinds import Kind

KIND = Kind(
    fit=lambda _: (Merges.create_empty().to_tokenizer(), {}), is_fitted=lambda _: False, fixed_vocab_size=256
)
