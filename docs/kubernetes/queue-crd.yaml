# schedsvc's Queue. Amounts are quantities, and times are written like 90s or 1h30m.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.schedsvc.io
spec:
  group: schedsvc.io
  scope: Cluster
  names:
    kind: Queue
    plural: queues
    singular: queue
    shortNames: [sq]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: GPU quota, type: string, jsonPath: '.spec.quota.nvidia\.com/gpu'}
        - {name: GPUs, type: string, jsonPath: '.status.used.nvidia\.com/gpu'}
        - {name: CPU, type: string, jsonPath: .status.used.cpu}
        - {name: Memory, type: string, jsonPath: .status.used.memory}
        - {name: Pending, type: integer, jsonPath: .status.pendingWorkloads}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: A share of the cluster.
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-validations:
                - rule: "!has(self.suspendAfter) || (has(self.order) && self.order == 'Shortest')"
                  message: suspendAfter needs the order Shortest
              properties:
                parent:
                  description: The queue that this one divides.
                  type: string
                quota:
                  description: What it is guaranteed, by resource, driver or DRIVER:MODEL.
                  type: object
                  additionalProperties: &quantity
                    x-kubernetes-int-or-string: true
                    anyOf: [{type: integer}, {type: string}]
                    pattern: '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$'
                limit:
                  description: What it and the queues below it never exceed.
                  type: object
                  additionalProperties: *quantity
                userLimit:
                  description: What each schedsvc.io/user may have in it and below it.
                  type: object
                  additionalProperties: *quantity
                weight:
                  description: Its part of what the quotas leave over. The default is 1.
                  type: integer
                  format: int64
                  minimum: 0
                priority:
                  description: Among its siblings, a higher one gets what is left over first.
                  type: integer
                  format: int32
                maxPriority:
                  description: Pods of a higher priority count as having this one.
                  type: integer
                  format: int32
                minRuntime:
                  description: Its pods are not evicted until they have run this long.
                  type: string
                  pattern: &time '^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+)$'
                movable:
                  description: Its pods may be evicted to make room, if they would fit elsewhere.
                  type: boolean
                skipUserTurns:
                  description: Its work goes in the queue's order, whoever's it is.
                  type: boolean
                order:
                  description: How work of one priority is ordered. The default is Arrival.
                  type: string
                  enum: [Arrival, Shortest]
                suspendAfter:
                  description: After this long, resumable work may give way to much shorter work.
                  type: string
                  pattern: *time
                maxRuntime:
                  description: Its pods are evicted once they have run this long.
                  type: string
                  pattern: *time
                enforceMaxRuntime:
                  description: A pod is evicted at its own schedsvc.io/max-runtime.
                  type: boolean
                usageHalfLife:
                  description: Past use lowers its share, and counts half after this long.
                  type: string
                  pattern: *time
                namespaces:
                  description: >-
                    The namespaces that may use it and the queues below it. Without this and
                    namespaceSelector, all may.
                  type: array
                  items: {type: string}
                namespaceSelector:
                  description: Namespaces with these labels may use it too.
                  type: object
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                defaultFor:
                  description: The namespaces whose pods go here if they name no queue.
                  type: array
                  items: {type: string}
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                state:
                  description: Active, or Invalid while its latest spec is not in force.
                  type: string
                message:
                  description: Why it is Invalid, or what is likely a mistake.
                  type: string
                used: &amounts
                  type: object
                  additionalProperties: {type: string}
                demand: *amounts
                fairShare: *amounts
                pendingWorkloads: {type: integer}
