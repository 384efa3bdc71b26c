"""Where rows come from: files, lists, `datasets` and the Hub, each with fast random access."""
