apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vacate
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vacate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vacate}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9466"}
    spec:
      hostPID: true # so that NVML lists every process on the node, and they can be named
      # The GPU Operator's NRI mode has no runtime class. There, remove it, deploy into the operator's namespace, and add
      # the annotation nvidia.cdi.k8s.io/container.serve: management.nvidia.com/gpu=all
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      # From GPU Operator 26.7, add nvidia.com/gpu.deploy.client: "true", and it stops this pod for driver upgrades.
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: open-runtime-folder # Kubernetes makes it for root alone
          image: vacate:0.3.0
          command: [sh, -c, "chgrp 10001 /run/vacate && chmod 2775 /run/vacate"]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: runtime, mountPath: /run/vacate}
      containers:
        - name: serve
          image: vacate:0.3.0
          args: [serve, --host, 0.0.0.0]
          env:
            - {name: VACATE_RUNTIME_DIR, value: /run/vacate}
            # It sees every GPU and takes none from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: 9466}
          # Not /healthz: a restart does not cure a hung driver, and the metrics should go on saying so.
          livenessProbe:
            tcpSocket: {port: metrics}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runtime, mountPath: /run/vacate, readOnly: true}
      volumes:
        - name: runtime
          hostPath: {path: /run/vacate, type: DirectoryOrCreate}
