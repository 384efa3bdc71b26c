"""`party`: look at the records of a file or folder. Plain JSONL is read without loading Arrow."""
