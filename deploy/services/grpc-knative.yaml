# gRPC on Knative, scaling to zero.
# v2serve manifest iris-grpc --storage-uri s3://my-bucket/iris --protocol grpc --mode knative --min-replicas 0
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris-grpc
  annotations:
    serving.kserve.io/deploymentMode: Serverless
spec:
  predictor:
    minReplicas: 0
    model:
      modelFormat:
        name: v2serve
      runtime: v2serve
      protocolVersion: grpc-v2
      storageUri: s3://my-bucket/iris
      ports:
      - name: h2c
        containerPort: 8081
        protocol: TCP
