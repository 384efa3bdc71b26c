"""`riffle init`: look at a sample of an input, and write a recipe that suits it."""
