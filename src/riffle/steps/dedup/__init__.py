"""Exact deduplication: hash each text, match the hashes in partitions, keep the first row of each text."""
