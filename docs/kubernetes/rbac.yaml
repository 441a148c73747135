# Who the bridge is, and the least that it needs.
apiVersion: v1
kind: Namespace
metadata:
  name: schedsvc
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: schedsvc
  namespace: schedsvc
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: schedsvc
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # For the indexes of a gang's Job that have failed for good.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  # For what a pod's owners say of its queue and gang, and for priorities that a PodGroup names.
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  - apiGroups: [schedsvc.io, scheduling.volcano.sh, scheduling.run.ai]
    resources: [queues]
    verbs: [list, watch]
  - apiGroups: [schedsvc.io]
    resources: [queues/status]
    verbs: [patch]
  - apiGroups: [scheduling.x-k8s.io, scheduling.k8s.io, scheduling.volcano.sh, scheduling.run.ai]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [scheduling.x-k8s.io, scheduling.k8s.io, scheduling.volcano.sh, scheduling.run.ai]
    resources: [podgroups/status]
    verbs: [patch]
  # For a PodGroup whose CRD has no status subresource.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [patch]
  - apiGroups: [scheduling.x-k8s.io]
    resources: [elasticquotas]
    verbs: [list, watch]
  - apiGroups: [kai.scheduler]
    resources: [topologies]
    verbs: [list, watch]
  - apiGroups: [topology.volcano.sh]
    resources: [hypernodes]
    verbs: [list, watch]
  # Operators whose pods are gangs.
  - apiGroups: [batch.volcano.sh]
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, watch]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [list, watch]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [list, watch]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices]
    verbs: [list, watch]
  # The patch adds the finalizer that protects an allocated claim.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch, patch]
  - apiGroups: [resource.k8s.io]
    # From Kubernetes 1.36, writing an allocation needs the second as well.
    resources: [resourceclaims/status, resourceclaims/binding]
    verbs: [patch]
  # The patches reserve a volume for a claim, and select the node to provision for.
  - apiGroups: [""]
    resources: [persistentvolumes, persistentvolumeclaims]
    verbs: [get, list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csidrivers, csinodes, csistoragecapacities, volumeattachments]
    verbs: [list, watch]
  # HAMi's node lock. Without HAMi, remove this rule.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: schedsvc
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: schedsvc
subjects:
  - kind: ServiceAccount
    name: schedsvc
    namespace: schedsvc
---
# Leader election.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: schedsvc
  namespace: schedsvc
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: schedsvc
  namespace: schedsvc
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: schedsvc
subjects:
  - kind: ServiceAccount
    name: schedsvc
    namespace: schedsvc
