"""Each module does the same jobs in its own way. One job runs in a process, once."""
