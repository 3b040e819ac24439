#!/usr/bin/env bash
# Runs one raysegda command on a Ray cluster inside a Slurm allocation. See README.md.
#   sbatch cluster/slurm.sh sweep prn-table3 data.root=/shared/shards --out /shared/runs/t3
#SBATCH --job-name=raysegda
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=48:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@120
set -euo pipefail

# A new token for each job. It lives only in the environment.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# This script runs on the first node. Two jobs may share a node, so the port depends on the job.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address=${nodes[0]}:$port

# Only what this job started is ended. `ray stop` would also end other people's Ray.
started=()
trap 'kill "${started[@]}" 2>/dev/null || true; wait' EXIT

start_on() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
    started+=($!)
}
start_on "${nodes[0]}" --head --port="$port" --include-dashboard=false --disable-usage-stats
for node in "${nodes[@]:1}"; do
    start_on "$node" --address="$address"
done

timeout 300 python - "$address" "${#nodes[@]}" <<'PYTHON'
import sys, time, ray
ray.init(sys.argv[1])
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON

# Two minutes before the time is up, the command closes its runs. Submitted again, it continues.
RAY_ADDRESS=$address raysegda "$@" &
command=$!
trap 'kill -TERM "$command"; wait "$command"' TERM
wait "$command"
