name: vocab_sweep
question: Which vocabulary sizes suit a small amount of text, after short training and after long?
large_bytes: 1500000
settings: {tokenizer.fit_bytes: large, protocol.train_bytes: 1500000}
arms:
  raw: {tokenizer: raw}
grid:
  protocol: [paper, converged]
  tokenizer:
    vocab_size: [1024, 2048, 4096, 8192, 16384, 32768, 65536]
analyses:
  sweep: {kind: sweep}
