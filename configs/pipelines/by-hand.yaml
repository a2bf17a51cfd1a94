# A 32-layer model on two GPUs of one node, and the CPUs of another.
address: auto
nodes: [192.168.1.11, 192.168.1.11, 192.168.1.12]
device: [cuda, cuda, cpu]
layers: [15, 15, 2]
link_security: "off" # only on a network that you trust
