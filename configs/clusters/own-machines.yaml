# Ray's cluster launcher, for machines that you can reach by ssh. From the checkout's root:
#   python -m build --sdist && ray up configs/clusters/own-machines.yaml
cluster_name: stageline
provider:
  type: local
  head_ip: 192.168.1.10
  worker_ips: [192.168.1.11, 192.168.1.12]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/stageline-dist: ./dist
# Every node needs the same Python and Ray, and a C compiler.
setup_commands:
  - python3 -m venv ~/stageline-env
  - ~/stageline-env/bin/pip install "ray[default]==2.61.0" ~/stageline-dist/stageline-*.tar.gz
  - grep -q stageline-env ~/.bashrc || echo 'source ~/stageline-env/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # Ray 2.61's newer autoscaler never starts the workers of a local provider.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
