"""One search for victims, with three policies: consolidate, reclaim and preempt.

Of two sets of victims, the better has the lower highest priority; then the fewer members; then the
lower sum of priorities. `search` tries one ceiling on priority at a time, `node` finds the ways to
clear one node, and `needs` and `estimates` spare it most trials by arithmetic. Only the applier's
own checks, on a fork, decide whether a set of victims is enough.
"""
