"""Turn a batch of texts into columns. A profile lists the annotators to run."""
