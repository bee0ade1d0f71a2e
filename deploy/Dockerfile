# One image for every pod: head, ingress and TPU host. Build it from the repository's root:
#   docker build --platform linux/amd64 -f deploy/Dockerfile -t IMAGE .

# torch_xla links libpython, which this image's Python has as a shared library.
FROM python:3.12-slim-bookworm

# The pods' stop hook and a job's probe use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home podserve \
    && install -d -o podserve -g podserve /cache \
    && pip install --no-cache-dir uv

ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /opt/podserve

# torch's default build brings gigabytes of CUDA libraries, which a TPU host never loads.
COPY pyproject.toml constraints.txt ./
RUN uv pip install --torch-backend cpu --constraint constraints.txt \
        --requirement pyproject.toml --extra tpu \
    && ! uv pip freeze | grep -E '^(nvidia-|triton==)'

COPY README.md setup.py ./
COPY protos protos
COPY scheduler scheduler
COPY worker worker
COPY cluster cluster
RUN uv pip install --no-deps .

USER 1000
WORKDIR /home/podserve
ENV HF_HOME=/cache

# A broken install fails here, and not on a TPU that is being paid for.
RUN PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 python -c "import torch_xla" && podserve --version

# This command refuses to start without a key, which must come from outside the image:
#   docker run -e PODSERVE_API_KEY -p 8000:8000 IMAGE
EXPOSE 8000
CMD ["podserve", "serve", "--host", "0.0.0.0"]
