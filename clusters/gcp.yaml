# Pre-emptible workers whose CPUs have bf16. Fill in each YOUR_ value; docs/clusters.md has the steps.
cluster_name: scarabs
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:  # holds the driver, so it is never pre-emptible
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
      serviceAccounts:
        - email: ray-autoscaler-sa-v1@YOUR_PROJECT.iam.gserviceaccount.com  # may read and write your bucket
          scopes: [https://www.googleapis.com/auth/cloud-platform]
  spot:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 22}
    node_config:
      machineType: c3-standard-22
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
      serviceAccounts:
        - email: ray-autoscaler-sa-v1@YOUR_PROJECT.iam.gserviceaccount.com  # may read and write your bucket
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      scheduling:
        - preemptible: true

# `ray up` is run from the top of a checkout, which every node gets a copy of.
file_mounts:
  ~/scarabs: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq -o DPkg::Lock::Timeout=600 python3-venv rsync
  - test -d ~/venv || python3 -m venv ~/venv
  - cd ~/scarabs && ~/venv/bin/pip install --quiet --constraint constraints.txt --editable '.[all]'
  - grep -q venv/bin ~/.profile || echo 'export PATH=$HOME/venv/bin:$PATH' >> ~/.profile
head_setup_commands:
  - ~/venv/bin/pip install --quiet google-api-python-client cryptography

# Ray starts in the checkout, so that a submitted `python jobs/ctr.py` is found there.
# With --working-dir, a relative output path goes under SCARABS_OUTPUT_ROOT, which outlives `ray down`.
# The dashboard stays on loopback: reach it with `ray dashboard`.
head_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    cd ~/scarabs && ulimit -n 65536 && SCARABS_OUTPUT_ROOT=gs://YOUR_BUCKET/scarabs
    PATH=$HOME/venv/bin:$PATH ray start --head --port=6379
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - cd ~/scarabs && ulimit -n 65536 && PATH=$HOME/venv/bin:$PATH ray start --address=$RAY_HEAD_IP:6379
