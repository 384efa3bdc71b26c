"""Find models on disk or on the Hugging Face Hub, and pin them in a lock file."""
