# Lets other machines call, with one of the keys in a file that user 10001 can read:
#   API_KEY_FILE=$PWD/api-keys docker compose -f deploy/compose.yaml -f deploy/compose.keys.yaml up
services:
  v2serve:
    command: [--model-store=/mnt/models, --api-key-file=/run/secrets/api-keys]
    secrets: [api-keys]
    ports: !override
      - 8080:8080
      - 8081:8081
      # Metrics need no key, so they stay on this machine.
      - 127.0.0.1:8082:8082
secrets:
  api-keys:
    file: ${API_KEY_FILE:?name a file of API keys, one on each line}
