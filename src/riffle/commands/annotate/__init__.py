"""`riffle annotate`: add the columns of a profile to every document, as Parquet."""
