name: adamw
kind: adamw
lr: 0.004
