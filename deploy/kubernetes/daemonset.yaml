# One daemon on each node. Pods reach it through the node's /run/latentd.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: latentd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: latentd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: latentd
    spec:
      automountServiceAccountToken: false
      # It flushes its writers before it stops.
      terminationGracePeriodSeconds: 300
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet makes host folders for root, and fsGroup does not apply to them.
        - name: folders
          image: latentd:0.1.0
          command: [chown, "60000:60000", /var/lib/latentd, /run/latentd]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [CHOWN]
          volumeMounts:
            - {name: store, mountPath: /var/lib/latentd}
            - {name: socket, mountPath: /run/latentd}
      containers:
        - name: latentd
          image: latentd:0.1.0
          # The umask admits the group 60000 to the socket.
          command: [sh, -c, "umask 007 && exec latentd --threads 8"]
          securityContext:
            runAsUser: 60000
            runAsGroup: 60000
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Half of the memory limit is for rings and windows, and half for the page cache.
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi}
          startupProbe:
            exec: {command: [latentctl, status]}
            timeoutSeconds: 15
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            exec: {command: [latentctl, status]}
            timeoutSeconds: 15
            periodSeconds: 20
          livenessProbe:
            exec: {command: [latentctl, status]}
            timeoutSeconds: 15
            periodSeconds: 30
            failureThreshold: 4
          volumeMounts:
            - {name: store, mountPath: /var/lib/latentd}
            - {name: socket, mountPath: /run/latentd}
      volumes:
        # Put this on the node's fastest local disk.
        - name: store
          hostPath: {path: /var/lib/latentd, type: DirectoryOrCreate}
        - name: socket
          hostPath: {path: /run/latentd, type: DirectoryOrCreate}
