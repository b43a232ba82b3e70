"""One rank of a worker: the only code that imports torch.

Each line below imports only from the lines under it.

    main, executor                   the process, which carries out the leader's orders
    cuda                             what differs on a GPU
    runner                           a forward pass through one pipeline stage
    models                           layers and weights
    attention, sampling, transfer    the work on a batch, and the KV hand-off
    batch, groups, linear            a batch's tensors, collectives and matrix products
    slots                            what is remembered of each running sequence
    pool                             the KV cache
    device                           memory and uploads
    distributed                      process groups
    node                             the connection to the node process
"""
