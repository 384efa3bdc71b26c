"""Find, split, read and write JSONL and Parquet. Every stage reads through `reader`."""
