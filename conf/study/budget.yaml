name: budget
question: Do the effects of fitting text and pretokenization last under longer training and in a larger model?
arms:
  raw_small: {tokenizer: raw, tokenizer.fit_bytes: small}
  raw: {tokenizer: raw, tokenizer.fit_bytes: large}
  gpt2: {tokenizer: gpt2, tokenizer.fit_bytes: large}
grid:
  protocol: [quick, paper, converged, {protocol: scaled, model: 27M}]
analyses:
  data: {kind: paired, first: raw_small, second: raw}
  pretokenization: {kind: paired, first: raw, second: gpt2}
