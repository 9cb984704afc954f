# docker build -t dirgeo .     Then, on a GPU: docker run --rm --gpus all --ipc=host dirgeo dirgeo doctor
ARG NGC_TAG=26.09-py3
FROM nvcr.io/nvidia/pytorch:${NGC_TAG}

# ssh and pdsh start DeepSpeed on other nodes, libaio serves its NVMe offload, and procps the job scripts.
# Installing the ssh server makes host keys, which every container of this image would share.
# The base image decides the release of Ubuntu, and so these packages' versions.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        libaio-dev openssh-client openssh-server pdsh procps \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

WORKDIR /opt/dirgeo

# The dependencies come before the code, so that a change to the code does not install them again.
COPY pyproject.toml constraints.txt ./
COPY docker/install_dependencies.py docker/
RUN python docker/install_dependencies.py

# Editable, so that the launch script, the recipes and the dirgeo command share one copy of the code.
# The base image's pins would apply to the build's own setuptools too.
COPY . .
RUN env -u PIP_CONSTRAINT python -m pip install --no-cache-dir --no-deps --editable . \
    && python -m compileall -q megatron_ext \
    && dirgeo --version
