# docker build -t schedsvc .
# The server listens on loopback, as a sidecar should. docs/security.md tells how to open it up.
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY schedsvc schedsvc
COPY clients clients
RUN python -m venv /opt/schedsvc && /opt/schedsvc/bin/pip install --no-cache-dir ".[kube]"

FROM python:3.11-slim
RUN useradd --uid 10001 --no-create-home schedsvc && install -d -o 10001 -g 10001 -m 700 /data
COPY --from=build /opt/schedsvc /opt/schedsvc
ENV PATH=/opt/schedsvc/bin:$PATH
ENV SCHEDSVC_STORE=sqlite:////data/schedsvc.db
# A port of its own keeps the health check working whatever the address and its TLS.
ENV SCHEDSVC_HEALTH_LISTEN=127.0.0.1:50052
# By number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 50051
HEALTHCHECK --interval=10s --timeout=8s --start-period=60s CMD ["schedsvc", "health", "--timeout", "5"]
ENTRYPOINT ["schedsvc"]
CMD ["serve"]
