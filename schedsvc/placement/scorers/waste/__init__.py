"""The expected-waste policy: place each task where it is expected to leave the least GPU unused.

`arrivals` counts what is asked for and keeps an outlook in the ledger, `tables` turns an outlook
into expected waste, `formula` reads them, and `score` rates nodes.
"""
