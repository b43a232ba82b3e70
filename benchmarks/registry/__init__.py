"""What a large fleet costs the registry and a router that follows it."""
