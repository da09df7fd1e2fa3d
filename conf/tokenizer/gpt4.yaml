name: gpt4
pattern: gpt4
