"""Byte-level BPE: `pretokenize` and `counting` prepare a sample, and `trainer` learns its `merges`."""
