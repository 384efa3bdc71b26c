"""What stands behind `riffle.sft`. Tokenizers are passed in, so transformers is never imported here."""
