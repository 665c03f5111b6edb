apiVersion: batch/v1
kind: Job
metadata:
  name: vacate-pipeline
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      # Before GPU Operator 25.10, add `runtimeClassName: nvidia` unless that is the default runtime.
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
      containers:
        - name: pipeline
          image: vacate:0.3.0
          args: [run, /data/pipeline.py, --workspace, /data/workspace, --resume]
          env:
            - {name: VACATE_RUNTIME_DIR, value: /run/vacate}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runtime, mountPath: /run/vacate}
            - {name: data, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: runtime
          hostPath: {path: /run/vacate, type: Directory} # the DaemonSet makes it
        - name: shared-memory # a pod's own has 64 MiB, too little for data loaders and NCCL
          emptyDir: {medium: Memory}
        - name: data
          persistentVolumeClaim: {claimName: pipeline-data} # yours, with pipeline.py on it
