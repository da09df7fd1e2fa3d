defaults:
  - text
  - study_settings
  - study: null
  - common
  - _self_
