defaults:
  - text
  - common
  - _self_

# Count one shard of the text of tokenizer.fit_bytes=all, instead of fitting: -m 'shard=range(8)' shard_count=8
shard: null
shard_count: null
