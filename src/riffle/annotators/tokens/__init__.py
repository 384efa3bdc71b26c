"""Texts as token ids, equal to those of `tokenizers`; and the `tokens` kind, which counts them."""
