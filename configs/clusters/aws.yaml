# Ray's cluster launcher on AWS: a small head, and up to four GPU workers that start on demand.
# From the checkout's root:
#   python -m build --sdist && ray up configs/clusters/aws.yaml
# Ask for the workers with: --device cuda --stages 4 --wait-s 900
cluster_name: stageline
max_workers: 4
idle_timeout_minutes: 10
provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # it only coordinates
    node_config: &machine
      InstanceType: m6i.large
      ImageId: ami-REPLACE # an Ubuntu image with the NVIDIA driver, gcc and Python's headers
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 200 } }
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      <<: *machine
      InstanceType: g6e.xlarge

file_mounts:
  ~/stageline-dist: ./dist
setup_commands:
  - python3 -m venv ~/stageline-env
  - ~/stageline-env/bin/pip install boto3 "ray[default]==2.61.0" ~/stageline-dist/stageline-*.tar.gz
  - grep -q stageline-env ~/.bashrc || echo 'source ~/stageline-env/bin/activate' >> ~/.bashrc
