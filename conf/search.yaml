# lmaudit.specs.search declares the other settings.
defaults:
  - text
  - lm
  - common
  - search_defaults
  - _self_
  - override tokenizer: gpt4
  - override protocol: quick

seed: 0
dry_run: false
