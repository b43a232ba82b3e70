"""A whole cluster on virtual time, where a seed decides every delay and fault.

Real: each worker's engine (scheduler, pages, prefix cache, rooms, links), roles and watchdog, the
registry's table and balancer, and the router's scheduler, placement, attempts and recovery.
Faked: the model, the wires, and the few lines of each service that join those to its sockets.
"""
