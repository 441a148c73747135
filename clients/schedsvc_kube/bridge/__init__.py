"""Schedules a live Kubernetes cluster through schedsvc. It needs the `kube` extra.

The bridge keeps nothing of its own. A session lists the cluster, syncs the service and then follows
both; after any fault that it cannot mend in place, a new session starts from the beginning.
"""
