defaults:
  - text
  - lm
  - study_settings
  - study: headline
  - common
  - _self_

dry_run: false
rerun: null  # a study's directory, to repeat in place of `study`
tolerance: 0.001  # the difference in bits per byte within which a rerun agrees
allow_classes: []  # the Python tokenizer classes that a rerun may import
