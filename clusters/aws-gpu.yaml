# Workers with four GPUs each. Fill in each YOUR_ value; docs/clusters.md has the steps.
# The image needs an NVIDIA driver and Python 3.11 or newer, as the Deep Learning Base AMI for Ubuntu 24.04 has.
cluster_name: scarabs-gpu
auth_mode: token
max_workers: 2
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone, since gradients cross between the nodes in every step
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:  # holds the driver, so it is never a spot instance
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: YOUR_GPU_AMI
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE}  # whose role has aws-head-policy.json
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6.12xlarge
      ImageId: YOUR_GPU_AMI
      IamInstanceProfile: {Name: YOUR_WORKER_PROFILE}  # whose role may read and write your bucket
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}

# `ray up` is run from the top of a checkout, which every node gets a copy of.
file_mounts:
  ~/scarabs: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  # On a GPU, torch compiles some kernels when it first runs them.
  - sudo apt-get update -qq && sudo apt-get install -y -qq -o DPkg::Lock::Timeout=600 python3-venv rsync gcc python3-dev
  - test -d ~/venv || python3 -m venv ~/venv
  - cd ~/scarabs && ~/venv/bin/pip install --quiet --constraint constraints.txt --editable '.[all]'
  - grep -q venv/bin ~/.profile || echo 'export PATH=$HOME/venv/bin:$PATH' >> ~/.profile
head_setup_commands:
  - ~/venv/bin/pip install --quiet boto3

# Ray starts in the checkout, so that a submitted `python jobs/ctr.py` is found there.
# With --working-dir, a relative output path goes under SCARABS_OUTPUT_ROOT, which outlives `ray down`.
# The dashboard stays on loopback: reach it with `ray dashboard`.
head_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    cd ~/scarabs && ulimit -n 65536 && SCARABS_OUTPUT_ROOT=s3://YOUR_BUCKET/scarabs
    PATH=$HOME/venv/bin:$PATH ray start --head --port=6379
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - cd ~/scarabs && ulimit -n 65536 && PATH=$HOME/venv/bin:$PATH ray start --address=$RAY_HEAD_IP:6379
