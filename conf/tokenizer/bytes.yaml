name: bytes
kind: bytes
vocab_size: 256
