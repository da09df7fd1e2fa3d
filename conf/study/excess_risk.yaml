name: excess_risk
question: Does pretokenization allow better tokenizers, or does it only find them from less text?
large_bytes: 50000000
arms:
  raw: {tokenizer: raw}
  gpt2: {tokenizer: gpt2}
  attach: {tokenizer: attach}
grid:
  tokenizer:
    fit_bytes: [small, 500000, 1500000, 6000000, large]
analyses:
  excess: {kind: excess_risk}
