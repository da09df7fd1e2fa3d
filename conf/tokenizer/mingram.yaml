name: mingram
kind: mingram
pattern: gpt4
overshoot: 1.15
