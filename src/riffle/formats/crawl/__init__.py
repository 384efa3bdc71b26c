"""Web archives: WARC, with pages as they were served, and WET, with their text."""
