# From the top of the repository: docker build -f deploy/Dockerfile --target cpu -t endstop:cpu .
# The other target is cuda. Torch's wheels bring their own CUDA, so both start from plain Python.

FROM python:3.11-slim-bookworm AS base
# KubeRay's probes call wget. Without libgomp, Numba silently runs the kernels on another thread pool.
RUN apt-get update && apt-get install -y --no-install-recommends wget libgomp1 && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --create-home endstop && install -d -o endstop /models /run/endstop
# Without this file, Ray's head asks three clouds' metadata services where it is.
RUN echo {} > /home/endstop/ray_bootstrap_config.yaml
# No virtual environment: KubeRay can start Ray in a login shell, which would drop it from PATH.
# Compiled kernels are kept with the models, since they are made for the machine that runs them.
# Even with usage statistics off, Ray's head reports that they are off, unless the URL is empty.
ENV PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/models/huggingface \
    NUMBA_CACHE_DIR=/models/numba \
    TRITON_CACHE_DIR=/models/triton \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    ENDSTOP_HOST=0.0.0.0
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['ray'], sep='\n')" > requirements.txt
EXPOSE 8000
CMD ["endstop", "serve"]

FROM base AS cuda
# Triton builds a small C module the first time that it runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install -c constraints.txt -r requirements.txt
COPY . .
RUN pip install --no-deps .
# GKE mounts the driver here, and leaves it to the image to look for it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# Without a GPU that it can use, this image fails to start. It never serves on the CPU instead.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility ENDSTOP_DEVICE=cuda
USER 1000
WORKDIR /home/endstop
VOLUME /models

FROM base AS cpu
ARG TORCH_FROM="-i https://download.pytorch.org/whl/cpu"
# Torch's index lacks the pinned versions of what torch needs, so only torch comes from there.
RUN pip install -c constraints.txt --no-deps $TORCH_FROM torch
RUN pip install -c constraints.txt -r requirements.txt
COPY . .
RUN pip install --no-deps .
USER 1000
WORKDIR /home/endstop
VOLUME /models
