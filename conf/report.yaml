defaults:
  - logger_settings
  - logger: wandb
  - common
  - _self_
