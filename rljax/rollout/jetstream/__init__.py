"""JetStream: its engines under our scheduler, and our engine in its server."""
