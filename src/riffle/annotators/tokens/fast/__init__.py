"""Faster ways to the ids of `tokenizers`, for the kinds of tokenizer on which the tests compare the two."""
