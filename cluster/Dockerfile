# One image for Ray's head and workers, and for the MLflow server. Torch's wheels bring CUDA.
#   docker build -f cluster/Dockerfile -t REGISTRY/raysegda:0.2.0 .
FROM python:3.14-slim-trixie

# train.compile needs a compiler, `ray up` needs ssh and rsync, and KubeRay's probes use wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

COPY pyproject.toml README.md /opt/raysegda/
COPY raysegda /opt/raysegda/raysegda
RUN pip install --no-cache-dir "/opt/raysegda[cluster,server]"
COPY cluster/mlflow/serve.sh /opt/raysegda/serve-mlflow.sh

ENV RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
USER 1000
WORKDIR /home/ray
