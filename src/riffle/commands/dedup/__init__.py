"""`riffle dedup`: hash the texts, match the hashes, and write the first row of each text."""
