"""Streams, which are relayed in whole events and recorded so that they can be resumed."""
