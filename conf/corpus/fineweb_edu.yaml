# 10 billion GPT-2 tokens, some 45 GB. protocol=scale_check streams 28 GB to fill a 20 GB `lm_train`;
# the other roles are full after 250 MB. `lm_val` is five times that protocol's `eval_bytes`.
name: fineweb_edu
kind: hub
path: HuggingFaceFW/fineweb-edu
subset: sample-10BT
shares: {tok_fit: 0.2, tok_val: 0.01, lm_train: 0.71, lm_val: 0.04, test: 0.04}
bytes: {lm_val: 10000000, test: 10000000}
