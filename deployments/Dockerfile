# The image for Docker and Kubernetes pools. From the repository's root:
#     docker build --file deployments/Dockerfile --tag winnow .
# The wheels of torch and vLLM bring CUDA's libraries; the host's NVIDIA runtime brings the driver.
FROM python:3.12-slim

# Triton and torch.compile call a C compiler at run time, `--project GIT_URL` needs git, and the sandbox bubblewrap.
# No wheel brings the verbs library or its drivers, and without them NCCL uses TCP instead of InfiniBand or RoCE.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap build-essential git libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv

RUN --mount=type=bind,target=/source \
    uv pip install --system --no-cache --compile-bytecode --constraint /source/constraints.txt \
    '/source[vllm,fla,hub-datasets]'

# The image has no nvcc, so vLLM turns FlashInfer off unless its kernels come compiled.
# `vllm download-kernels` runs this command too, but cannot start where there is no GPU.
RUN PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility DO_NOT_TRACK=1
WORKDIR /job
