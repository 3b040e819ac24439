"""Real servers on loopback for the fault suite: PostgreSQL, SeaweedFS's S3 and MLflow."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import boto3
from helpers import REPOSITORY
from local import free_port, wait_for_port

PROGRAMS = os.pathsep.join(
    [str(Path(sys.executable).parent), str(REPOSITORY / ".servers/bin"), os.environ["PATH"]]
)


def program(name):
    found = shutil.which(name, path=PROGRAMS)
    assert found, f"{name} is missing. `make faults` installs it."
    return found


class Server:
    def __init__(self, command, port, log, **options):
        self.command, self.port, self.log, self.options = command, port, log, options
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, process_group=0, **self.options
            )
        wait_for_port(self.port, self.process, self.log)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def until_it_works(call, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def object_store(folder):
    """Returns the server, and the variables that reach its bucket `lab`."""
    port, key = free_port(), secrets.token_hex(16)
    keys = [{"accessKey": "tests", "secretKey": key}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (folder / "s3").mkdir()
    command = [program("weed"), "server", "-ip=127.0.0.1", f"-dir={folder}/s3", "-s3"]
    command += [f"-s3.config={folder}/s3.json", f"-s3.port={port}", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=64"]
    command += [f"-{part}.port={free_port()}" for part in ("master", "volume", "filer")]
    command += [f"-{part}.port.grpc={free_port()}" for part in ("master", "volume", "filer", "s3")]
    server = Server(command, port, folder / "s3.log", cwd=folder)
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": key,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    client = boto3.Session("tests", key, None, "us-east-1").client(
        "s3", endpoint_url=variables["AWS_ENDPOINT_URL"]
    )
    until_it_works(lambda: client.create_bucket(Bucket="lab"))
    until_it_works(lambda: client.put_object(Bucket="lab", Key="ready", Body=b"yes"))
    return server, variables


def database(folder):
    port, password, data = free_port(), secrets.token_hex(16), folder / "postgres"
    (folder / "password").write_text(password)
    data.mkdir()
    # PostgreSQL refuses to run as root.
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    if user:
        folder.chmod(0o755)
        shutil.chown(data, "nobody")
    setup = [program("initdb"), data, "-U", "mlflow", "-A", "scram-sha-256", "--no-sync"]
    subprocess.run(
        [*setup, "--pwfile", folder / "password"], check=True, capture_output=True, **user
    )
    command = [program("postgres"), "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", ""]
    server = Server(command, port, folder / "postgres.log", **user)
    variables = {"PGHOST": "127.0.0.1", "PGPORT": str(port), "PGUSER": "mlflow"}
    variables |= {"PGPASSWORD": password, "PGDATABASE": "postgres"}
    until_it_works(lambda: subprocess.check_output([program("pg_isready")], env=variables))
    return server, variables


def tracking_server(folder, reach):
    """By the script that cluster/mlflow runs. `reach` has the other two servers' variables."""
    port, password = free_port(), secrets.token_hex(16)
    environment = os.environ | reach | {"PATH": PROGRAMS, "MLFLOW_PORT": str(port)}
    environment |= {"MLFLOW_WORKERS": "1", "MLFLOW_ARTIFACTS_DESTINATION": "s3://lab/mlflow"}
    environment |= {"MLFLOW_AUTH_ADMIN_PASSWORD": password}
    environment |= {"MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(16)}
    script = REPOSITORY / "cluster/mlflow/serve.sh"
    server = Server([script], port, folder / "mlflow.log", env=environment, cwd=folder)
    return server, {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
        "MLFLOW_TRACKING_USERNAME": "admin",
        "MLFLOW_TRACKING_PASSWORD": password,
    }
