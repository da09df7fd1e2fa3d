name: gpt2
pattern: gpt2
