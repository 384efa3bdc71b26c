"""`riffle run`: the stages in order, then the report."""
