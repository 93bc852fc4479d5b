# docker build -f docker/cpu.Dockerfile -t hybridrl:cpu .
FROM debian:bookworm-slim

# Debian removes a package's old release with each fix, so a pinned one would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's index of CPU builds. Without it, pip takes the CUDA build, which is several GB larger.
ARG PIP_EXTRA_INDEX_URL
ENV HYBRIDRL_DEVICE=cpu HYBRIDRL_EXTRAS=lora,s3,tensorboard LANG=C.UTF-8

# The install is editable and comes before the source, so a change of source does not repeat it.
WORKDIR /opt/hybridrl
COPY pyproject.toml LICENSE ./
COPY docker/constraints.txt docker/
COPY scripts/setup scripts/install_*.py scripts/
RUN mkdir hybridrl && touch hybridrl/__init__.py README.md \
    && PIP_NO_CACHE_DIR=1 scripts/setup \
    && .venv/bin/pip show --quiet vllm
COPY . .

# The links are for login shells, which reset PATH.
ENV PATH=/opt/hybridrl/.venv/bin:$PATH
RUN ln -s /opt/hybridrl/.venv/bin/hybridrl /opt/hybridrl/.venv/bin/ray /usr/local/bin/ \
    && hybridrl --version
WORKDIR /workspace
CMD ["hybridrl", "doctor"]
