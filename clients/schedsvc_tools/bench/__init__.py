"""`make bench`: schedsvc beside kube-scheduler and Nomad, and each figure beside its target."""
