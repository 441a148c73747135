"""Load on a server through gRPC: a synthetic workload, and ways to place it."""
