"""Operators whose pods are gangs, though nobody has written a PodGroup."""
