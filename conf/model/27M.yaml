name: 27M
width: 512
layers: 6
mlp_width: 1344
heads: 8
context: 256
batch_size: 64
