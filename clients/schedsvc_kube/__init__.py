"""Kubernetes objects as input to schedsvc, and the bridge that schedules a live cluster."""
