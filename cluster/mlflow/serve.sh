#!/usr/bin/env bash
# MLflow with logins, PostgreSQL and an S3 bucket. Every secret comes from the environment:
#   PGHOST, PGUSER, PGPASSWORD, PGDATABASE; AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY
set -euo pipefail
: "${MLFLOW_AUTH_ADMIN_PASSWORD:?Set it to 12 characters or more}"
: "${MLFLOW_FLASK_SERVER_SECRET_KEY:?Set it to a random string}"
: "${MLFLOW_ARTIFACTS_DESTINATION:?Set it to s3://BUCKET/FOLDER}"

# libpq reads the PG variables itself, so no URI holds the password.
database=postgresql+psycopg2://
MLFLOW_AUTH_CONFIG_PATH=$(mktemp)
export MLFLOW_AUTH_CONFIG_PATH MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=0
cat >"$MLFLOW_AUTH_CONFIG_PATH" <<INI
[mlflow]
default_permission = NO_PERMISSIONS
database_uri = $database
admin_username = admin
authorization_function = mlflow.server.auth:authenticate_request_basic_auth
auth_cache_ttl_seconds = 60
INI

exec mlflow server --app-name basic-auth --backend-store-uri "$database" \
    --host "${MLFLOW_HOST:-127.0.0.1}" --port "${MLFLOW_PORT:-5000}" --workers "${MLFLOW_WORKERS:-2}"
