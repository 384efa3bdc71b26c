"""Look at data and at outputs."""
