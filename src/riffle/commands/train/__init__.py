"""`riffle train`: a scorer of the `lite` kind, from labelled documents."""
