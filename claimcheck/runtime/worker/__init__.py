"""Running the delivery loop outside Lambda: a supervisor, and its child processes."""
