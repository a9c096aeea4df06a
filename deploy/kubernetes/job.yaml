# A trainer on one node. A pod that replaces it goes on from the checkpoint, on any node.
apiVersion: batch/v1
kind: Job
metadata:
  name: latentd-train
spec:
  backoffLimit: 20
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        # The daemon's group.
        supplementalGroups: [60000]
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trainer
          image: latentd-trainer:0.1.0
          command: [torchrun, --master-addr=127.0.0.1, --master-port=29500, --nproc-per-node=1]
          args: [train_resumable.py, --dataset, /shared/gpt2, --checkpoint, /shared/run.pt]
          env:
            # PyTorch looks its user up by this name, and the image has no account for the uid.
            - {name: USER, value: trainer}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          volumeMounts:
            # The folder and not the socket, which is a new file whenever the daemon restarts.
            - {name: socket, mountPath: /run/latentd, readOnly: true}
            - {name: shared, mountPath: /shared}
      volumes:
        - name: socket
          hostPath: {path: /run/latentd, type: Directory}
        - name: shared
          persistentVolumeClaim: {claimName: shared}
