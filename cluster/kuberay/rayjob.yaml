# One sweep on the cluster of raycluster.yaml. KubeRay never reruns a RayJob that has ended, so
# each `kubectl create -f` of this file makes a new one, which continues the sweep.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: prn-table3-
spec:
  clusterSelector: {ray.io/cluster: raysegda}
  entrypoint: >-
    raysegda sweep prn-table3 data.root=s3://BUCKET/shards
    --out s3://BUCKET/runs/prn-table3 --register prn
  runtimeEnvYAML: |
    env_vars: {RAYSEGDA_DETACHED: "1", RAY_JOB_STOP_WAIT_TIME_S: "60"}
  submitterPodTemplate:
    metadata:
      labels: {app: raysegda}
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: raysegda:0.2.0
