"""Fair shares: how each contested resource is divided among the queues, from the root down.

    fair_shares  the shares of one request or pass: start here
    pools        what is contested: a resource, among the nodes and devices that some work can use
    division     one pool, divided down the tree of queues
    portions     the arithmetic among siblings
    tree         the accounts

An *account* is a queue with all below it, or a queue's own work (see `placement/entitlement.py`).
"""

from schedsvc.planning.shares.division import Contest, Division
from schedsvc.planning.shares.fair_shares import FairShares
from schedsvc.planning.shares.tree import ROOT

__all__ = ["ROOT", "Contest", "Division", "FairShares"]
