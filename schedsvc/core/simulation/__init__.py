"""Simulate: the planners run on a fork in which the caller's suppositions are true."""
