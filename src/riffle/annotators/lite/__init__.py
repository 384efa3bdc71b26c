"""The `lite` kind: a small educational-quality scorer for English that ships with riffle."""
