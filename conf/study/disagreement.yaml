name: disagreement
question: Do the metrics that need no language model choose the tokenizer that the language model chooses?
settings: {tokenizer.fit_bytes: large}
arms:
  raw: {tokenizer: raw}
  gpt2: {tokenizer: gpt2}
  attach: {tokenizer: attach}
analyses:
  metrics: {kind: disagreement}
  gpt2: {kind: paired, first: raw, second: gpt2}
  attach: {kind: paired, first: raw, second: attach}
