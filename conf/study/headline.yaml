name: headline
question: What does a language model gain from more fitting text, and what from pretokenization?
arms:
  raw_small: {tokenizer: raw, tokenizer.fit_bytes: small}
  raw: {tokenizer: raw, tokenizer.fit_bytes: large}
  gpt2: {tokenizer: gpt2, tokenizer.fit_bytes: large}
analyses:
  data: {kind: paired, first: raw_small, second: raw}
  pretokenization: {kind: paired, first: raw, second: gpt2}
