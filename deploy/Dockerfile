# From the repository's root:
#   docker build -f deploy/Dockerfile -t v2serve:0.2.0 .
#   docker build -f deploy/Dockerfile -t v2serve:0.2.0-cuda --build-arg VARIANT=cuda .
# For models that use torch.compile, add --build-arg COMPILER=g++.
ARG VARIANT=cpu

FROM python:3.11.13-slim-bookworm AS base

# The variants differ only in torch's build. Its CUDA wheels carry their own libraries; the node brings the driver.
FROM base AS cpu
ENV TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cpu"

# PyPI's torch 2.13 has CUDA 13.0, which needs driver 580 or later. cli/manifest/pod.py says so too.
FROM base AS cuda
ENV TORCH_SOURCE="" NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin

FROM ${VARIANT} AS build
COPY constraints.txt /src/
RUN python -m venv /opt/venv
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps --constraint /src/constraints.txt $TORCH_SOURCE torch
COPY . /src
RUN /opt/venv/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[transformers,image,speech,onnx,otel]'
# These are TorchServe's Java half and torch's tests. torch/include stays, as torch.compile needs it.
RUN cd /opt/venv/lib/python3.*/site-packages && rm -rf ts/frontend torch/test

FROM ${VARIANT}
ARG COMPILER=""
RUN if [ -n "$COMPILER" ]; then \
      apt-get update && apt-get install -y --no-install-recommends $COMPILER && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp
USER 10001:10001
EXPOSE 8080 8081 8082
ENTRYPOINT ["v2serve", "start", "--host=0.0.0.0"]
CMD ["--model-store=/mnt/models"]
