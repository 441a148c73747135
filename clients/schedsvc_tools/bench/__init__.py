"""`make bench`: schedsvc beside kube-scheduler, and each figure beside its target."""
