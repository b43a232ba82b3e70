"""What differs on an NVIDIA GPU: memory, kernels, graphs and NCCL."""
