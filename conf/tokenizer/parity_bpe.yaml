name: parity_bpe
kind: parity_bpe
pattern: gpt4
unit: byte
global_merges: 0
