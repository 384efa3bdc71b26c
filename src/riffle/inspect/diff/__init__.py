"""`riffle diff`: how two builds differ."""
