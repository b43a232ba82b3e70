"""The registry's HTTP routes, its metrics and its dashboard."""
