# The router, the registry and `pdgate status`, without torch. From the repository's root:
#   docker build -f deploy/docker/router.Dockerfile -t pdgate-router:0.2.0 .
FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/pdgate \
    && /opt/pdgate/bin/pip install --no-cache-dir -c /src/constraints.txt "/src[kubernetes,otel]"

FROM python:3.11-slim
COPY --from=build /opt/pdgate /opt/pdgate
RUN useradd --uid 10001 --create-home pdgate
ENV PATH=/opt/pdgate/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
EXPOSE 30000 8990
ENTRYPOINT ["pdgate"]
CMD ["router", "--host", "0.0.0.0"]
