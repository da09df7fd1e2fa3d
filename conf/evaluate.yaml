# lmaudit.specs.evaluate documents these settings.
defaults:
  - text
  - common
  - _self_

run: null
pretrained_model: null
eval_stride: null
eval_context: null
add_bos: null
token_bits: false
allow_classes: []
