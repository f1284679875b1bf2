# Applied over a running service of this name, it gives the new models a tenth of the traffic.
# v2serve manifest iris-canary --storage-uri s3://my-bucket/iris-v2 --canary-percent 10
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris-canary
  annotations:
    serving.kserve.io/deploymentMode: Serverless
spec:
  predictor:
    minReplicas: 1
    canaryTrafficPercent: 10
    model:
      modelFormat:
        name: v2serve
      runtime: v2serve
      protocolVersion: v2
      storageUri: s3://my-bucket/iris-v2
