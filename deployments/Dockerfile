# The image for Docker and Kubernetes pools. From the repository's root:
#     docker build --file deployments/Dockerfile --tag winnow .
# The wheels of torch and vLLM bring CUDA's libraries; the host's NVIDIA runtime brings the driver.
FROM python:3.12-slim

# Triton and torch.compile call a C compiler at run time, `--project GIT_URL` needs git, and the sandbox bubblewrap.
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap build-essential git \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv

RUN --mount=type=bind,target=/source \
    uv pip install --system --no-cache --compile-bytecode --constraint /source/constraints.txt \
    '/source[vllm,hub-datasets]'

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility DO_NOT_TRACK=1
WORKDIR /job
