name: bpe_dropout
pattern: gpt2
dropout: 0.1
