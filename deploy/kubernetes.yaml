# A server under concordia-run, with the rules of the "restricted" Pod Security Standard.
# Change the image, the command, the port and the memory.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  replicas: 1
  # A rolling update would wait for a second GPU.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: server}
  template:
    metadata:
      labels: {app: server}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # A Service named concordia would otherwise add CONCORDIA_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: my-server:protected  # from deploy/Dockerfile
          args: [vllm, serve, Qwen/Qwen3-8B]  # not `command`, which would replace concordia-run
          env:
            # The kubelet and Prometheus call the pod's address, not its loopback.
            - {name: CONCORDIA_METRICS, value: "0.0.0.0:9464"}
            # Step retry needs the weights' size, and exact replay all the GPU memory in use.
            - {name: CONCORDIA_LOG_BUDGET, value: 96Gi}
            - {name: CONCORDIA_STATE_DIR, value: /state/named}
            # Models, compiled kernels and incident reports are kept under it.
            - {name: HOME, value: /state}
            # PyTorch looks up the user's name, and this user id has none.
            - {name: USER, value: server}
          ports:
            - {name: http, containerPort: 8000}
            - {name: concordia, containerPort: 9464}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 128Gi}
          # No traffic until the server listens, nor while its GPU fails the health check.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: concordia}
            periodSeconds: 10
            timeoutSeconds: 8
            failureThreshold: 2
          # A restart after two minutes with a GPU that is dead or silent.
          livenessProbe:
            httpGet: {path: /alive, port: concordia}
            periodSeconds: 10
            timeoutSeconds: 8
            failureThreshold: 12
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: state, mountPath: /state}
      volumes:
        - {name: tmp, emptyDir: {}}
        # The default has 64 MiB, and vLLM's queues take 160 MiB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
        - {name: state, persistentVolumeClaim: {claimName: server-state}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: server-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
