# A head, and 0 to 8 GPU workers that come and go with the trials. See ../README.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raysegda
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      metadata:
        labels: {app: raysegda}
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: raysegda:0.2.0
            envFrom: [{secretRef: {name: raysegda-keys}}]
            # A pod that outgrows its ephemeral storage is evicted, so the cache stays well below it.
            env: [{name: RAYSEGDA_CACHE_GB, value: "10"}]
            resources:
              requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 30Gi}
              limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 30Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: {app: raysegda}
        spec:
          restartPolicy: Never
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: raysegda:0.2.0
              envFrom: [{secretRef: {name: raysegda-keys}}]
              env: [{name: RAYSEGDA_CACHE_GB, value: "50"}]
              resources:
                requests: {cpu: "7", memory: 28Gi, nvidia.com/gpu: 1, ephemeral-storage: 80Gi}
                limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: 1, ephemeral-storage: 80Gi}
