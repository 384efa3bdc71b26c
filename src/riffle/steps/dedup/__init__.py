"""Deduplication: sign each text, match the signatures in partitions, keep the first row of each group."""
