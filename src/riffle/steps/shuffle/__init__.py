"""The exact shuffle: count the rows, scatter them into sorted runs, gather the runs into shards."""
