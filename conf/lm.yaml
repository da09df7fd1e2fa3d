# Settings of the commands that train, beside those in text.yaml.
defaults:
  - model_settings
  - optimizer_settings
  - trainer_settings
  - logger_settings
  - model: tiny
  - optimizer: muon
  - trainer: auto
  - logger: wandb
  - _self_
