"""The expected-waste policy: place each task where it is expected to leave the least GPU unused.

`learning` finds the new tasks in a commit, `arrivals` counts them and keeps an outlook in the
ledger, `tables` turns an outlook into expected waste, `formula` reads them, and `score` rates
nodes.
"""
