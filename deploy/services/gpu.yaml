# A GPU for each replica, with REST and gRPC together.
# v2serve manifest embed --storage-uri s3://my-bucket/embed --gpus 1 --protocol both
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: embed
  annotations:
    serving.kserve.io/deploymentMode: RawDeployment
spec:
  predictor:
    minReplicas: 1
    model:
      modelFormat:
        name: v2serve
      runtime: v2serve
      protocolVersion: v2
      storageUri: s3://my-bucket/embed
      runtimeVersion: 0.2.0-cuda
      args:
      - --require-gpus=1
      ports:
      - name: http1
        containerPort: 8080
        protocol: TCP
      - name: h2c
        containerPort: 8081
        protocol: TCP
      resources:
        requests:
          cpu: '6'
          memory: 14Gi
          nvidia.com/gpu: '1'
        limits:
          cpu: '6'
          memory: 14Gi
          nvidia.com/gpu: '1'
