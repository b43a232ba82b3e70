"""A whole cluster on virtual time, where a seed decides every delay and fault.

Real: each worker's engine (scheduler, pages, prefix cache, rooms, links) and watchdog, the
registry's table, and the router's placement, breakers and recovery. Faked: the model, the
wires, and the few lines of each service that join those parts to its sockets.
"""
