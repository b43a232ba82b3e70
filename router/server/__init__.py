"""The HTTP server, which reads and admits each request and writes its reply."""
