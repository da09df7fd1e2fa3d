# Set tokenizer.vocab_size to the best size of study=vocab_sweep, whose runs are then reused.
name: mdl_pick
question: What does a language model lose at the vocabulary size that MDL picks?
large_bytes: 1500000
settings:
  protocol: converged
  protocol.train_bytes: 1500000
  tokenizer.fit_bytes: large
  tokenizer.vocab_size: 2048
arms:
  mdl: {tokenizer: raw, tokenizer.stop: mdl}
  fixed: {tokenizer: raw}
analyses:
  mdl_pick: {kind: paired, first: mdl, second: fixed, claim: false}
