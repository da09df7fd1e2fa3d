# lmaudit.specs.study.FinalTestSpec declares the settings.
defaults:
  - text
  - lm
  - study_settings
  - study: headline
  - common
  - final-test_defaults
  - _self_
