# A model straight from Hugging Face, for clients that have one of the keys in a Secret.
# v2serve manifest search --storage-uri hf://sentence-transformers/all-MiniLM-L6-v2 --api-key-secret search-keys
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: search
spec:
  predictor:
    minReplicas: 1
    model:
      modelFormat:
        name: v2serve
      runtime: v2serve
      protocolVersion: v2
      storageUri: hf://sentence-transformers/all-MiniLM-L6-v2
      args:
      - --api-key-file=/var/run/secrets/v2serve/api/keys
      volumeMounts:
      - name: v2serve-api-keys
        mountPath: /var/run/secrets/v2serve/api
        readOnly: true
    volumes:
    - name: v2serve-api-keys
      secret:
        secretName: search-keys
        items:
        - key: api-keys
          path: keys
