"""The language model: the only layer that imports torch and Lightning.

`windows` splits encoded text for training and scoring. `train_state` holds the `model`, its `loss` and its
`optimizer`. `module` is the LightningModule, and `training` configures the Trainer. `windows`, `history`,
`cost_model` and `distributed` do not import torch, so a finished run can be read without it.
"""
