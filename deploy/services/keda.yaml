# KEDA adds replicas while more than 32 requests are unanswered in each.
# v2serve manifest sentiment --storage-uri s3://my-bucket/sentiment --namespace default --scale-on queue --max-replicas 8 --prometheus-url http://prometheus.monitoring:9090
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: sentiment
  namespace: default
  annotations:
    serving.kserve.io/deploymentMode: RawDeployment
    serving.kserve.io/autoscalerClass: keda
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 8
    autoScaling:
      metrics:
      - type: External
        external:
          metric:
            backend: prometheus
            serverAddress: http://prometheus.monitoring:9090
            query: sum(v2serve_requests_in_flight{pod=~"sentiment-predictor-[a-z0-9]+-[a-z0-9]{5}",namespace="default"})
          target:
            type: Value
            value: '32'
    model:
      modelFormat:
        name: v2serve
      runtime: v2serve
      protocolVersion: v2
      storageUri: s3://my-bucket/sentiment
