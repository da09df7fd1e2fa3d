"""Tokenizers written in Python.

classes       import a class that the user named, and turn its exceptions into messages
fingerprint   hashes of a class's code and of an object's state, for cache keys
state         an object's fitted state as bytes, and back
adapter       such an object as a `Tokenizer`
"""
