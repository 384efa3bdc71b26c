"""A file's bytes as UTF-8, through compression and encodings."""
