# Your own hosts, each with ssh, rsync, and Python 3.11 or newer with venv. Fill in each YOUR_ value.
# Hosts with GPUs also need gcc and Python's headers, since torch compiles some kernels when it first runs them.
cluster_name: scarabs
auth_mode: token

provider:
  type: local
  head_ip: YOUR_HEAD_ADDRESS
  worker_ips: [YOUR_FIRST_WORKER_ADDRESS, YOUR_SECOND_WORKER_ADDRESS]
auth:
  ssh_user: YOUR_USER

# `ray up` is run from the top of a checkout, which every node gets a copy of.
file_mounts:
  ~/scarabs: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  - test -d ~/venv || python3 -m venv ~/venv
  - cd ~/scarabs && ~/venv/bin/pip install --quiet --constraint constraints.txt --editable '.[all]'
  - grep -q venv/bin ~/.profile || echo 'export PATH=$HOME/venv/bin:$PATH' >> ~/.profile

# Ray starts in the checkout, so that a submitted `python jobs/ctr.py` is found there.
# With --working-dir, a relative output path goes under SCARABS_OUTPUT_ROOT, which every host must mount.
# The dashboard stays on loopback: reach it with `ray dashboard`.
head_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    cd ~/scarabs && ulimit -n 65536 && SCARABS_OUTPUT_ROOT=YOUR_SHARED_FOLDER
    PATH=$HOME/venv/bin:$PATH ray start --head --port=6379
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - cd ~/scarabs && ulimit -n 65536 && PATH=$HOME/venv/bin:$PATH ray start --address=$RAY_HEAD_IP:6379
