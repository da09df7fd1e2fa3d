name: presplit
kind: presplit
bytes: {tok_fit: null, tok_val: null, lm_train: null, lm_val: null, test: null}
