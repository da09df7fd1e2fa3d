name: sample_variance
question: How much does LM-BPB depend on which small sample the tokenizer was fitted on?
arms:
  raw_small: {tokenizer: raw, tokenizer.fit_bytes: small}
grid:
  tokenizer:
    sample: [0, 1, 2, 3, 4]
analyses:
  variance: {kind: variance}
