"""A tokenizer as the files that training stacks load.

origin           the settings and the recipe that are stored beside a tokenizer's file
chat_template    a template's text, its markers, and the token that closes a reply
special_tokens   the ids of the start, end, padding, user's and reserved tokens
directory        the files for transformers, and how a directory of them is published
rank_file        the rank file and pattern for tiktoken
verification     whether each library gives the source's ids
"""
