# cluster=pair: two Slurm nodes, with two ranks on each.
launcher: slurm
nodes: 2
ranks_per_node: 2
time_min: 10
