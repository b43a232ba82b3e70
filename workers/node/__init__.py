"""The node process: starts and watches ranks, and gives the engine its clock and its sockets."""
