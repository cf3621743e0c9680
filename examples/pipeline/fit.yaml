# Prepares data, trains on two nodes, and evaluates. From this folder:
#   python -m workflows.pipeline --config-dir . --config-name fit +cluster=slurm
#   python -m workflows.pipeline --config-dir . --config-name fit +cluster=mpi 'cluster.hosts=[n1,n2]'
#   python -m workflows.pipeline --config-dir . --config-name fit steps.train.cluster.nodes=1
points: 2000

steps:
  prepare:
    command: [prepare.py, --points, "${points}"]
  train:
    command: [train.py, --epochs, 50]
    after: [prepare]
    cluster: {nodes: 2}
  evaluate:
    command: [evaluate.py]
    after: [prepare, train]
