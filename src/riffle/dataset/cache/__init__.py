"""The cache: its entries, the encoding of rows, the logs that hold them, and its upkeep."""
