"""Plan a stage's units, run the missing ones on an executor, and record them."""
