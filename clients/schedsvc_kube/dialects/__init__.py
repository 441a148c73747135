"""The words in which pods state their gangs, queues and topology: ours, and other projects'.

Each is a `base.Dialect` in a file of its own, listed in `registry.py`. `reader.Reader` asks them
all about a pod, and gives one `reading.Reading`.
"""
