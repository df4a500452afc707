# One model on one GPU for each pod. This has not run on a cluster. See docs/operations.md.
#
#   kubectl create secret generic mmserve --from-literal=api-key="$(openssl rand -hex 32)"
#   kubectl apply -f examples/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmserve
spec:
  replicas: 1
  # A rollout must outlast the startup probe. Its new pod needs a free GPU beside the old one's.
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: mmserve}
  template:
    metadata:
      labels: {app: mmserve}
    spec:
      # The preStop sleep, then --drain-timeout, then time to end the connections and the engine.
      terminationGracePeriodSeconds: 160
      # Kubernetes would otherwise fill the MMSERVE_* variables with the Service's address.
      enableServiceLinks: false
      # The pod's first process then reaps any orphan, as `docker run --init` does.
      shareProcessNamespace: true
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: mmserve
          image: registry.example.com/mmserve:0.1.0  # Build it from the Dockerfile, and push it.
          command: [mmserve, serve]
          args:
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --drain-timeout=120
          env:
            - name: MMSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: mmserve, key: api-key}
            - name: HF_TOKEN  # only for a gated or private model
              valueFrom:
                secretKeyRef: {name: mmserve, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          # Connections are refused until the model is loaded. This allows 30 minutes for that.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # /health needs no key, passes while the server is full or paused, and fails in a drain.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # The server exits by itself if its engine dies or freezes, so this is only for a hung
          # front end. It takes longer to fail than a drain lasts.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 10
          lifecycle:
            # New requests get a 503 from SIGTERM on, so the Service must stop sending them first.
            preStop:
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - {name: models, mountPath: /home/mmserve/huggingface}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # With a PersistentVolumeClaim here, a new pod need not download the model again.
        - name: models
          emptyDir: {}
        # NCCL and Ray need more than a container's 64 MiB of shared memory.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mmserve
spec:
  selector: {app: mmserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
