"""A worker's generation routes, which turn request bodies into jobs and tokens into replies."""
