"""Users' functions: freeze one when it is handed over, give it a key, and observe what it reads."""
