"""Features that a node's kubelet declares (Kubernetes 1.35), and that some pods cannot do without.

Each becomes a label of the node, which such a pod selects.
"""

from schedsvc_kube.objects import Node, Pod

_PREFIX = "features.schedsvc.io/"
_RESTART_ALL = "RestartAllContainersOnContainerExits"
_USERS_ON_HOST_NETWORK = "UserNamespacesHostNetworkSupport"


def declared_labels(node: Node) -> dict[str, str]:
    known = (_RESTART_ALL, _USERS_ON_HOST_NETWORK)
    return {_PREFIX + name: "true" for name in node.status.declared_features if name in known}


def needed_labels(pod: Pod) -> dict[str, str]:
    spec, needed = pod.spec, {}
    for container in spec.init_containers + spec.containers:
        for rule in container.restart_policy_rules:
            if rule.action == "RestartAllContainers":
                needed[_PREFIX + _RESTART_ALL] = "true"
    if spec.host_network and not spec.host_users:
        needed[_PREFIX + _USERS_ON_HOST_NETWORK] = "true"
    return needed
