"""The `fasttext` kind: the probability of one label, as the fastText library reports it."""
