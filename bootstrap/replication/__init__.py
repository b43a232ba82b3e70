"""Replication, which copies a standalone registry's table to the routers that follow it."""
