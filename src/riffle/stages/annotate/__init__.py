"""Add the columns of a profile to every document, as Parquet."""
