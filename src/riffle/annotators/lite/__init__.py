"""The `lite` kind: linear scorers. One ships with riffle, and `riffle train` makes others."""
