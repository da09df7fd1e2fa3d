# lmaudit.specs.check declares the settings.
defaults:
  - corpus_settings
  - tokenizer_settings
  - corpus: sotu
  - tokenizer: gpt2
  - common
  - check_defaults
  - _self_

source: null  # a file, a directory or a Hub id, in place of `tokenizer`
