"""How a node reaches other nodes: its addresses, its WebSockets and the messages on them."""
