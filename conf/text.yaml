# Settings of the commands that read a corpus. Each `*_settings` holds the defaults from lmaudit.specs.
defaults:
  - corpus_settings
  - tokenizer_settings
  - protocol_settings
  - corpus: sotu
  - tokenizer: gpt2
  - protocol: paper
  - _self_
