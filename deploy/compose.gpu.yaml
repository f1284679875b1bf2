# Serves on all of the machine's GPUs, or stops and says why it cannot:
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  v2serve:
    image: v2serve:0.2.0-cuda
    build:
      args: {VARIANT: cuda}
    entrypoint: [v2serve, start, --host=0.0.0.0, --require-gpus=1]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
