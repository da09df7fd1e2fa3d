name: baselines
question: How do a unigram tokenizer, GPT-2's own vocabulary and shrinkage compare with plain BPE?
arms:
  gpt2: {tokenizer: gpt2, tokenizer.fit_bytes: large}
  unigram: {tokenizer: unigram, tokenizer.fit_bytes: large}
  pretrained: {tokenizer: gpt2_pretrained}
  raw_small: {tokenizer: raw, tokenizer.fit_bytes: small}
  shrinkage: {tokenizer: shrinkage, tokenizer.fit_bytes: small}
analyses:
  unigram: {kind: paired, first: gpt2, second: unigram}
  pretrained: {kind: paired, first: gpt2, second: pretrained}
  shrinkage: {kind: paired, first: raw_small, second: shrinkage}
