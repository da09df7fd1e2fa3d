"""Search for a tokenizer that beats BPE with GPT-4's pattern on the user's text.

space       the choices, and the run that a design stands for
screening   the forecast of each design, with no language model
halving     language-model runs on `tok_val` that leave one finalist
pipeline    the whole search, and its confirmation on `lm_val`
"""
