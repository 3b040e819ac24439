# An MLflow server for a cluster. See ../README.md. Secrets come from your shell's environment.
name: raysegda-mlflow
services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${PGPASSWORD:?}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s
  mlflow:
    build: {context: ../.., dockerfile: cluster/Dockerfile}
    command: [/opt/raysegda/serve-mlflow.sh]
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
    # This machine only, unless you name its address on the cluster's private network.
    ports: ["${PRIVATE_ADDRESS:-127.0.0.1}:5000:5000"]
    environment:
      PGHOST: postgres
      PGUSER: mlflow
      PGDATABASE: mlflow
      PGPASSWORD: ${PGPASSWORD:?}
      MLFLOW_HOST: 0.0.0.0  # inside the container
      MLFLOW_SERVER_ALLOWED_HOSTS: localhost:5000,127.0.0.1:5000,${PRIVATE_ADDRESS:-127.0.0.1}:5000
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_AUTH_ADMIN_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_FLASK_SERVER_SECRET_KEY:?}
      MLFLOW_ARTIFACTS_DESTINATION: ${MLFLOW_ARTIFACTS_DESTINATION:?}
      # Passed on if set. Leave out the endpoint for Amazon's S3, and the keys for an instance role.
      AWS_ENDPOINT_URL:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_DEFAULT_REGION:
volumes:
  database:
