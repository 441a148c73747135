"""Frozen values, and the changes between states."""
