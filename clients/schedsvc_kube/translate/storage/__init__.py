"""Kubernetes' storage as the service's volumes and storage pools.

A claim becomes a volume, and one that waits for its first consumer has a request. What could meet
that request becomes a pool: a free PersistentVolume, a CSIStorageCapacity, or a class whose
provisioner publishes no capacity.
"""
