# From the top of a checkout: docker build -f clusters/kuberay/Dockerfile -t YOUR_REGISTRY/scarabs:0.3.0 .
FROM python:3.11-slim
# KubeRay's health probes call wget. On a GPU, torch compiles some kernels when it first runs them.
RUN apt-get update && apt-get install -y --no-install-recommends wget gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 ray
WORKDIR /home/ray/scarabs
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY scarabs scarabs
COPY jobs jobs
RUN pip install --no-cache-dir --constraint constraints.txt '.[all]'
USER 1000
