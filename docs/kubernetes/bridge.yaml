# The bridge, with schedsvc as its native sidecar on a Unix socket. Set `image` to your build.
# GKE admits a pod of a system priority class only where a quota names the class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: critical-pods
  namespace: schedsvc
spec:
  hard: {pods: "10"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical]}
---
# Of several replicas, the holder of the Lease schedules. Each has its own store, so give each the
# same queues.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: schedsvc
  namespace: schedsvc
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: schedsvc}
  template:
    metadata:
      labels: {app.kubernetes.io/name: schedsvc}
    spec:
      serviceAccountName: schedsvc
      priorityClassName: system-cluster-critical
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: schedsvc}
      # Service links would set variables that start with SCHEDSVC_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: schedsvc
          image: schedsvc:0.1.0
          restartPolicy: Always
          args:
            - serve
            - --listen=unix:///run/schedsvc/schedsvc.sock
            - --store=sqlite:////data/schedsvc.db
          # For the probes, and for `kubectl exec`.
          env:
            - {name: SCHEDSVC_SERVER, value: "unix:///run/schedsvc/schedsvc.sock"}
          startupProbe:
            exec: {command: [schedsvc, health]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          livenessProbe:
            exec: {command: [schedsvc, health, --live]}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/schedsvc}
            - {name: data, mountPath: /data}
      containers:
        - name: bridge
          image: schedsvc:0.1.0
          args:
            - kube-bridge
            - --server=unix:///run/schedsvc/schedsvc.sock
            - --health-listen=0.0.0.0:8080
            - --lease=schedsvc/schedsvc
          ports:
            - {name: health, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /livez, port: health}
            initialDelaySeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext: *confined
          volumeMounts:
            - {name: socket, mountPath: /run/schedsvc}
      volumes:
        - name: socket
          emptyDir: {}
  # Only the queues need this volume. The bridge rebuilds all else from the cluster.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
