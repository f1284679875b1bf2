# A V2 service that ran on KServe's TorchServe runtime. Its storage is untouched.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: mnist
spec:
  predictor:
    model:
      modelFormat:
        name: pytorch
      runtime: v2serve # the one added line
      protocolVersion: v2
      storageUri: s3://my-bucket/mnist
