# docs/operating.md says how to run this image, and what has been checked.
# CUDA's libraries come from pip, and the container's runtime supplies the driver.
FROM python:3.12-slim-bookworm

ARG EXTRAS=cuda13,media,server

COPY . /tmp/source
# vLLM's Helm chart starts a program named vllm.
RUN pip install --no-cache-dir "/tmp/source[${EXTRAS}]" \
    && rm -r /tmp/source \
    && ln -s jaxllm /usr/local/bin/vllm \
    && useradd --uid 10001 --user-group --create-home jaxllm \
    && install -d -o jaxllm -g jaxllm /cache /cache/huggingface /cache/jaxllm

ENV XDG_CACHE_HOME=/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Downloaded models, and compiled programs.
VOLUME ["/cache/huggingface", "/cache/jaxllm"]

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/jaxllm
EXPOSE 8000

# The port stays closed while models download and compile. The first success ends that period.
HEALTHCHECK --start-period=2h --interval=30s --timeout=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

ENTRYPOINT ["jaxllm", "serve", "--host", "0.0.0.0"]
