# lmaudit.specs.compare declares the other settings.
defaults:
  - text
  - lm
  - common
  - compare_defaults
  - _self_
  - override protocol: quick

seed: 0
dry_run: false
