# Meant for model=544M. Its 1,536,000 windows start 13,005 bytes apart, so one pass over 20 GB holds them all,
# and they overlap only where tokens are longer than 6.35 bytes on average.
name: scale_check
steps: 6000
train_bytes: 20000000000
eval_every: 500
eval_bytes: 2000000
stride: 6.35
