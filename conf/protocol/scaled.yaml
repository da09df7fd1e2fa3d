# Meant for model=27M.
name: scaled
steps: 20000
train_bytes: 96000000
eval_every: 250
