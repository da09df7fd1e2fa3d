# lmaudit.specs.intrinsic declares the settings.
defaults:
  - text
  - common
  - intrinsic_defaults
  - _self_
