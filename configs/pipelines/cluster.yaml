# One stage for each GPU of a running Ray, or for each node where it has no GPUs.
address: auto
goal: throughput
link_ports: 7000-7099 # open these between the nodes, beside Ray's own ports
wait_s: 600 # time for an autoscaler to add a first worker
