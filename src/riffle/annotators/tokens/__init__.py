"""The `tokens` kind: the length of each text's default encoding, as `tokenizers` gives it."""
