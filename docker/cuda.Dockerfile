# docker build -f docker/cuda.Dockerfile -t hybridrl:cuda .
# The CUDA release is PyTorch's. The devel image has nvcc, since vLLM compiles kernels as it runs.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# NCCL finds InfiniBand and RoCE through the verbs libraries. KubeRay's probes call wget.
# Ubuntu removes a package's old release with each fix, so a pinned one would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv wget \
        ibverbs-providers ibverbs-utils libibverbs1 libnuma1 librdmacm1t64 \
    && rm -rf /var/lib/apt/lists/*

# NCCL reaches AWS's EFA through libfabric and a plug-in, both of which AWS's installer brings.
ARG EFA_INSTALLER_VERSION
WORKDIR /tmp/efa
RUN if [ -n "$EFA_INSTALLER_VERSION" ]; then \
        wget -qO efa.tar.gz \
            "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_INSTALLER_VERSION.tar.gz" \
        && tar -xf efa.tar.gz --strip-components=1 && apt-get update \
        && DEBIAN_FRONTEND=noninteractive ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify \
        && ldconfig && ldconfig -p >libraries && grep libnccl-net libraries \
        && rm -rf /tmp/efa/* /var/lib/apt/lists/*; \
    fi

# vllm or sglang. Their pins differ, so an image has one of them.
ARG ENGINE=vllm
ENV HYBRIDRL_DEVICE=cuda HYBRIDRL_EXTRAS=kuberay,lora,megatron,s3,tensorboard,wandb,$ENGINE LANG=C.UTF-8

# The install is editable and comes before the source, so a change of source does not repeat it.
WORKDIR /opt/hybridrl
COPY pyproject.toml LICENSE ./
COPY docker/constraints*.txt docker/
COPY scripts/setup scripts/install_*.py scripts/
RUN mkdir hybridrl && touch hybridrl/__init__.py README.md \
    && PIP_NO_CACHE_DIR=1 scripts/setup \
    && .venv/bin/python -c 'import torch; assert torch.backends.cuda.is_flash_attention_available()'

# Without FlashInfer's precompiled kernels, each new container compiles them as vLLM starts. This is
# the command that `vllm download-kernels` runs. vLLM's own command line fails where there is no GPU.
ARG FLASHINFER_KERNELS=download
RUN if [ "$FLASHINFER_KERNELS" != skip ]; then \
        PIP_NO_CACHE_DIR=1 .venv/bin/python -m flashinfer download-kernels; \
    fi

# PyTorch and vLLM each bring flash attention. This adds the flash-attn package for the given
# architectures, such as "80;90". It is compiled from source, which takes hours on a small machine.
ARG FLASH_ATTN_CUDA_ARCHS
ARG MAX_JOBS=4
RUN if [ -n "$FLASH_ATTN_CUDA_ARCHS" ]; then \
        .venv/bin/pip install --no-cache-dir "setuptools>=77,<81" "wheel>=0.45" \
        && FLASH_ATTENTION_FORCE_BUILD=TRUE PATH=/opt/hybridrl/.venv/bin:$PATH \
            .venv/bin/pip install --no-cache-dir --no-build-isolation flash-attn==2.8.3.post2; \
    fi

# Megatron uses Transformer Engine's layers if it finds them. Its part for PyTorch is compiled from
# source, against the cuDNN and NCCL that came with PyTorch.
ARG TRANSFORMER_ENGINE_VERSION
RUN if [ -n "$TRANSFORMER_ENGINE_VERSION" ]; then \
        nvidia=$(.venv/bin/python -c 'import nvidia; print(nvidia.__path__[0])') \
        && .venv/bin/pip install --no-cache-dir "setuptools>=77,<81" "wheel>=0.45" "pybind11>=2.13" \
        && CPATH=$nvidia/cudnn/include:$nvidia/nccl/include PATH=/opt/hybridrl/.venv/bin:$PATH \
            .venv/bin/pip install --no-cache-dir --no-build-isolation \
            "transformer-engine[core_cu13,pytorch]==$TRANSFORMER_ENGINE_VERSION"; \
    fi
COPY . .

# The links are for login shells, which reset PATH.
ENV PATH=/opt/hybridrl/.venv/bin:$PATH
RUN ln -s /opt/hybridrl/.venv/bin/hybridrl /opt/hybridrl/.venv/bin/ray /usr/local/bin/ \
    && hybridrl --version
WORKDIR /workspace
ENTRYPOINT []
CMD ["hybridrl", "doctor"]
