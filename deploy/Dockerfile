# An image for GPU jobs and for the node service. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t vacate:0.3.0 .
FROM python:3.11-slim-bookworm

# The NVIDIA container runtime adds the driver. "utility" brings NVML, without which nothing can be verified.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# No GPU unless one is granted: `docker run --gpus` and Kubernetes' device plugin both replace this.
ENV NVIDIA_VISIBLE_DEVICES=void
# TensorFlow 2.21 does not look for cuSOLVER where pip puts it, and would then skip the GPU.
ENV LD_LIBRARY_PATH=/usr/local/lib/python3.11/site-packages/nvidia/cusolver/lib

COPY pyproject.toml constraints.txt README.md /src/
COPY service /src/service
COPY stages /src/stages
COPY monitors /src/monitors
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[tft,report]" "tensorflow[and-cuda]==2.21.0" \
    && useradd --create-home --uid 10001 vacate

USER 10001
WORKDIR /home/vacate
ENTRYPOINT ["vacate"]
CMD ["doctor"]
