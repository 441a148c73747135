"""Traces of batch jobs, and the schedules that policies make of them."""
