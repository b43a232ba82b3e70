"""Rigs that measure any PD router from outside: its cost, its placement and its recovery."""
