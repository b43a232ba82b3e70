"""The node process, which starts and watches ranks and gives the engine its clock and sockets.

From the top down:

- `app`, `backend` and `metrics` serve HTTP.
- `leader` is node 0, with `decider` to run the engine and `followers` to admit the other nodes.
  `follower` is any other node.
- `node` is what both kinds share.
- `processes/`, `network/` and `model` are the parts that a node is built from.
"""
