"""Exact deduplication: hash each text, match the hashes in partitions, write the first row of each text."""
