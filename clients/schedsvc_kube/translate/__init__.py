"""Kubernetes objects as schedsvc's messages, so that verdicts are kube-scheduler 1.34's.

Pure functions, shared by the commands and the bridge.
"""
