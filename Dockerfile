# docker build -t gridkit .                        torch and gridkit
# docker build -t gridkit:devel --target devel .   and the compilers, for `gridkit install`
#
# Both bases need apt and the same python3. docs/clusters.md describes the arguments.
ARG BUILD_BASE=nvidia/cuda:13.0.3-devel-ubuntu24.04
ARG RUNTIME_BASE=ubuntu:24.04

FROM ${RUNTIME_BASE} AS torch
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates libgomp1 python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*
ARG PIP_CERT PIP_FIND_LINKS PIP_INDEX_URL PIP_EXTRA_INDEX_URL
ARG TORCH_VERSION=2.14.1
ARG TORCH_INDEX_URL
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir \
        ${TORCH_INDEX_URL:+"--index-url=${TORCH_INDEX_URL}"} "torch==${TORCH_VERSION}"

FROM ${BUILD_BASE} AS compilers
# NVIDIA's container runtime would load the compat libcuda, which fails on many GPUs and drivers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ git python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* /usr/local/cuda*/compat

# The kernels do not link torch, so this stage needs none. It audits the binary that it builds.
FROM compilers AS build
ARG PIP_CERT PIP_FIND_LINKS PIP_INDEX_URL PIP_EXTRA_INDEX_URL
ARG TORCH_CUDA_ARCH_LIST="7.5;8.0;8.6;9.0;10.0;12.0+PTX"
COPY . /src
RUN python3 -m venv /opt/builder \
    && GRIDKIT_CUDA=1 /opt/builder/bin/pip wheel -v --no-cache-dir --no-deps -w /wheel /src

FROM compilers AS devel
COPY --from=torch /opt/venv /opt/venv
ARG PIP_CERT PIP_FIND_LINKS PIP_INDEX_URL PIP_EXTRA_INDEX_URL
ENV PATH=/opt/venv/bin:${PATH} \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    PYTHONNOUSERSITE=1 \
    USER=gridkit
COPY --from=build /wheel /opt/wheel
RUN pip install --no-cache-dir /opt/wheel/*.whl
USER 10001:10001
RUN python -m gridkit.selftest
# The base's entry point prints a banner, which would spoil --json.
ENTRYPOINT []
CMD ["python", "-m", "gridkit.selftest", "--require-gpu"]

FROM torch AS runtime
ARG PIP_CERT PIP_FIND_LINKS PIP_INDEX_URL PIP_EXTRA_INDEX_URL
# Some clusters mount the driver in /usr/local/nvidia. Apptainer mounts the user's home, whose
# packages must not replace these. torch asks for a user's name, which an arbitrary id lacks.
ENV PATH=/opt/venv/bin:${PATH} \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONNOUSERSITE=1 \
    USER=gridkit
COPY --from=build /wheel /opt/wheel
RUN pip install --no-cache-dir /opt/wheel/*.whl
USER 10001:10001
RUN python -c "from gridkit.native import binaries; binaries.load('cuda')" \
    && python -m gridkit.selftest
ENTRYPOINT []
CMD ["python", "-m", "gridkit.selftest", "--require-gpu"]
