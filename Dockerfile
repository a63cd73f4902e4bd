# docker build --target cpu -t regraft .
# docker build --target gpu -t regraft:gpu .
#
# BASE is any Debian-like image with Python 3.11 or newer and its venv module. The GPU target needs
# no CUDA base: the libraries come as Python packages, and the driver from the container runtime.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS source
RUN python3 -m venv /opt/regraft
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY client/regraft client/regraft
COPY service service

# pip compiles the bytecode, which a read-only root could never cache.
FROM source AS build-cpu
RUN /opt/regraft/bin/pip install --no-cache-dir --compile -c constraints.txt '.[s3,tflite,onnx]'

FROM source AS build-gpu
RUN /opt/regraft/bin/pip install --no-cache-dir --compile -c constraints.txt '.[s3,tflite,onnx,gpu]'

FROM ${BASE} AS runtime
RUN mkdir /spool && chown 10001:10001 /spool
ENV PATH=/opt/regraft/bin:$PATH HOME=/tmp REGRAFT_SPOOL=/spool
USER 10001:10001
EXPOSE 50051 9464
ENTRYPOINT ["regraft"]
# This refuses to start until it is given tokens, client certificates or --allow-unauthenticated.
CMD ["serve", "--listen=0.0.0.0:50051", "--metrics-listen=0.0.0.0:9464"]

FROM runtime AS gpu
COPY --from=build-gpu /opt/regraft /opt/regraft
# GKE mounts the driver there, and does not tell the dynamic linker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility REGRAFT_DEVICES=gpu \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM runtime AS cpu
COPY --from=build-cpu /opt/regraft /opt/regraft
