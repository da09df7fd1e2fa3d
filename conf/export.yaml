# lmaudit.specs.export declares the settings of a tokenizer's export.
defaults:
  - corpus_settings
  - tokenizer_settings
  - corpus: sotu
  - tokenizer: gpt2
  - common
  - export_defaults
  - _self_

source: null  # a tokenizer: a file, a directory, a Hub id or a preset
run: null  # or the directory that `lmaudit train` printed
to: null  # null is a directory under output_dir
