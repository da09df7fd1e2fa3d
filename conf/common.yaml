# Settings of every command.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

output_dir: outputs
json: false

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}/cache/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
