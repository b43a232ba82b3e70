"""Overlapping faults in a real cluster under mixed traffic, judged from outside.

Clients never retry. Every answer must equal that of an unbroken run, each worker must hand off
again after its fault, and at the end no page may be held and no process may still be growing.
"""

from testing.chaos.dealer import run

__all__ = ["run"]
