"""Strict stand-ins for third-party engines.

Each refuses, hangs, crashes or answers wrongly where its engine does; `test_traps.py` holds both
to that. They are processes, take the engine's own command line, and hand KV over on sockets.
"""
