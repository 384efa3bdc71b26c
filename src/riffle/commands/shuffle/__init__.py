"""`riffle shuffle`: count the rows, scatter them into spills, and gather the shards."""
