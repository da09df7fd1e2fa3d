name: chinese
question: Do the effects hold for text that is written without spaces?
settings: {corpus: wikipedia_zh}
arms:
  raw_small: {tokenizer: raw, tokenizer.fit_bytes: small}
  raw: {tokenizer: raw, tokenizer.fit_bytes: large}
  gpt2: {tokenizer: gpt2, tokenizer.fit_bytes: large}
  count_one: {tokenizer: raw, tokenizer.fit_bytes: small, tokenizer.stop: count_one}
  unigram: {tokenizer: unigram, tokenizer.fit_bytes: large}
analyses:
  data: {kind: paired, first: raw_small, second: raw}
  pretokenization: {kind: paired, first: raw, second: gpt2}
  count_one: {kind: paired, first: raw_small, second: count_one}
  unigram: {kind: paired, first: gpt2, second: unigram}
