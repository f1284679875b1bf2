# REST, in the cluster's default mode.
# v2serve manifest iris --storage-uri s3://my-bucket/iris
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris
spec:
  predictor:
    minReplicas: 1
    model:
      modelFormat:
        name: v2serve
      runtime: v2serve
      protocolVersion: v2
      storageUri: s3://my-bucket/iris
