"""The router: admits, places, attempts and relays requests."""
