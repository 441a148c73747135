"""The expected-waste policy: place each task where it is expected to leave the least GPU unused.

`learning` finds the new tasks in a commit, and `arrivals` counts them. From the counts, `outlook`
works out what to expect, and `tables` turns that into expected waste. `formula` reads the tables,
`rooms` applies it to one node, and `score` rates nodes.
"""
