name: gpt2_pretrained
kind: pretrained
source: openai-community/gpt2
