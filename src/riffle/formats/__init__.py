"""Find, split, read and write JSONL, Parquet and CSV. Every stage reads through `reader`."""
