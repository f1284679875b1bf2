apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: v2serve
spec:
  annotations:
    prometheus.kserve.io/port: "8082"
    prometheus.kserve.io/path: /metrics
    prometheus.io/scrape: "true"
    prometheus.io/port: "8082"
    prometheus.io/path: /metrics
  supportedModelFormats:
    - name: v2serve
      version: "1"
      autoSelect: true
      priority: 1
    # Only for a service that names this runtime, so installing it moves none.
    - name: pytorch
      version: "1"
      autoSelect: false
  protocolVersions: [v2, grpc-v2]
  containers:
    # No ports: Knative allows one, so each service lists its own.
    - name: kserve-container
      image: v2serve:0.2.0
      command: [v2serve, start]
      args:
        - --model-store=/mnt/models
        - --host=0.0.0.0
        - --http-port=8080
        - --grpc-port=8081
        - --metrics-port=8082
        - --drain-delay=5
      env:
        - {name: TMPDIR, value: /tmp}
        - {name: HOME, value: /tmp}
      # Live at once, while models load; ready when they have.
      startupProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 2
        failureThreshold: 60
      # Knative points this probe at the service's one port. The gRPC port answers it too.
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 2
      # `kubectl describe pod` then shows why the server would not start.
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      volumeMounts:
        - {name: v2serve-scratch, mountPath: /tmp}
  volumes:
    # Models are unpacked here.
    - name: v2serve-scratch
      emptyDir: {}
