# The name counts the embedding table at tokenizer.vocab_size=32768.
name: 544M
width: 1280
layers: 26
mlp_width: 3328
heads: 10
context: 2048
batch_size: 256
