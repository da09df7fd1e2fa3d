name: superbpe
kind: superbpe
pattern: gpt2
