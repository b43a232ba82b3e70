# A worker for NVIDIA GPUs, which also runs on a CPU. From the repository's root:
#   docker build -f deploy/docker/worker.Dockerfile -t pdgate-worker:0.2.0 .
# torch's wheels bring CUDA, NCCL and Triton; the container runtime adds the driver.
FROM python:3.11-slim AS build
COPY constraints.txt /src/
# torch has a layer of its own, so that a change to pdgate does not fetch it again.
RUN python -m venv /opt/pdgate \
    && /opt/pdgate/bin/pip install --no-cache-dir -c /src/constraints.txt torch==2.13.0
COPY . /src
RUN /opt/pdgate/bin/pip install --no-cache-dir -c /src/constraints.txt "/src[worker,otel]"

FROM python:3.11-slim
# Triton compiles its launchers at run time. NCCL needs libibverbs to use InfiniBand or RoCE.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/pdgate /opt/pdgate
RUN useradd --uid 10001 --create-home pdgate && install -d -o pdgate /models
ENV PATH=/opt/pdgate/bin:$PATH PYTHONUNBUFFERED=1 HF_HOME=/models \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
USER 10001
EXPOSE 30001 8998
ENTRYPOINT ["pdgate"]
CMD ["worker", "--host", "0.0.0.0"]
