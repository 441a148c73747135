"""The pending queue: which enqueued workloads are worth another attempt, and in what order."""
