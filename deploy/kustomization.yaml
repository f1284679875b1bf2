# The runtime and every example of an InferenceService. Put your own storage URIs in the services first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - runtime
  - services/rest.yaml
  - services/grpc-knative.yaml
  - services/gpu.yaml
  - services/keda.yaml
  - services/canary.yaml
  - services/hub-with-keys.yaml
  - services/from-torchserve.yaml
