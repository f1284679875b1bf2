# The runtime alone: applying this moves no service.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - v2serve.yaml
images:
  # Set newName to where you pushed the image.
  - name: v2serve
    newName: v2serve
    newTag: 0.2.0
