name: mdl
question: Which vocabulary size describes the fitting text in the fewest bits?
arms:
  raw: {tokenizer: raw}
grid:
  tokenizer:
    fit_bytes: [small, 500000, 1500000, large]
analyses:
  mdl: {kind: mdl}
