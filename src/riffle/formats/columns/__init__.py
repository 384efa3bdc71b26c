"""Types and fields of rows, whichever format they came from."""
