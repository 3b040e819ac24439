# `ray up cluster/aws.yaml`: a steady head, and 0 to 8 spot GPU workers. See README.md.
# Fill in the values in capitals. No node has a public address, so run this from inside the VPC.
cluster_name: raysegda
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/KEY_PAIR.pem

docker:
  image: REGISTRY/raysegda:0.2.0
  container_name: raysegda
  run_options: [--ulimit nofile=65536:65536, --env RAY_AUTH_MODE=token, --env-file /home/ubuntu/keys.env]
  # Ray picks NVIDIA's container runtime, which shows no GPU without these.
  worker_run_options:
    - --env NVIDIA_VISIBLE_DEVICES=all
    - --env NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The file of keys, RAY_AUTH_TOKEN among them, comes from Secrets Manager into a RAM disk.
initialization_commands:
  - >-
    umask 077 && aws secretsmanager get-secret-value --secret-id raysegda --query SecretString
    --output text > /dev/shm/keys.env && ln -sf /dev/shm/keys.env /home/ubuntu/keys.env

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI_WITH_DOCKER_AND_NVIDIA_DRIVERS
      KeyName: KEY_PAIR
      # Without a group of your own, Ray makes one that opens SSH to everyone.
      SecurityGroupIds: [SECURITY_GROUP]
      SubnetIds: [PRIVATE_SUBNET]
      IamInstanceProfile: {Name: HEAD_PROFILE}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, Encrypted: true}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: AMI_WITH_DOCKER_AND_NVIDIA_DRIVERS
      KeyName: KEY_PAIR
      SecurityGroupIds: [SECURITY_GROUP]
      SubnetIds: [PRIVATE_SUBNET]
      IamInstanceProfile: {Name: WORKER_PROFILE}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, Encrypted: true}}]

cluster_synced_files: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# Each runs in that node's own container.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
