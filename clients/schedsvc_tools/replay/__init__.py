"""Replays a GPU cluster trace, in the CSV format of Alibaba's cluster-trace-gpu-v2023."""
