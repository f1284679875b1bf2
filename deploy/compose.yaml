# Serves a model store on this machine's loopback address. From the repository's root:
#   docker compose -f deploy/compose.yaml up --build
# MODEL_STORE names another folder. Add compose.keys.yaml to let other machines call, and compose.gpu.yaml for GPUs.
name: v2serve
services:
  v2serve:
    image: v2serve:0.2.0
    build: {context: .., dockerfile: deploy/Dockerfile}
    # The server cannot see that only loopback leads to it, so it is told to keep out the pages of a browser here.
    command: [--model-store=/mnt/models, --refuse-web-pages]
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:8081:8081
      - 127.0.0.1:8082:8082
    volumes:
      - type: bind
        source: ${MODEL_STORE:-../model_store}
        target: /mnt/models
        read_only: true
        bind: {create_host_path: false}
      # Models are unpacked here, and rollbacks are saved here.
      - scratch:/tmp
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/v2/health/ready')"]
      interval: 10s
      timeout: 5s
      start_period: 10m
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    restart: unless-stopped
    # The server takes up to 24 s to answer what it holds.
    stop_grace_period: 30s
volumes:
  scratch:
