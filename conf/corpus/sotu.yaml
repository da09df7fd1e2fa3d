# 249 speeches are few, so these shares are the ones that fill `lm_train` and `lm_val` under protocol=paper.
name: sotu
kind: sotu
shares: {tok_fit: 0.34, tok_val: 0.03, lm_train: 0.56, lm_val: 0.04, test: 0.03}
