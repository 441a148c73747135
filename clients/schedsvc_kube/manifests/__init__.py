"""Reads Kubernetes objects from files, as `kubectl get` prints them or as people write them."""

from schedsvc_kube.manifests.collection import Manifests, read_manifests

__all__ = ["Manifests", "read_manifests"]
