defaults:
  - text
  - lm
  - common
  - _self_

seed: 0
dry_run: false
