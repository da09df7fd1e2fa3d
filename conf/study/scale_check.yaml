name: scale_check
question: Does the order of raw, gpt2 and unigram hold in a model of 544M parameters?
seeds: [0]
settings:
  corpus: fineweb_edu
  model: 544M
  protocol: scale_check
  tokenizer.vocab_size: 32768
  tokenizer.fit_bytes: large
arms:
  raw: {tokenizer: raw}
  gpt2: {tokenizer: gpt2}
  unigram: {tokenizer: unigram}
analyses:
  pretokenization: {kind: paired, first: raw, second: gpt2}
  unigram: {kind: paired, first: gpt2, second: unigram}
