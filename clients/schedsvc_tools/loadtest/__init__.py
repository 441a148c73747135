"""Load on a server through gRPC: a synthetic workload, and two ways to place it."""
