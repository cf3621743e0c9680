# @package _global_
# A site's settings, written once for everyone. Copy slurm/site, edit this file, and then:
#
#   export RANKWISE_CONFIG_DIR=/path/to/site
#   python -m workflows.train cluster=mysite cluster.nodes=2
#
# As it stands, it fits the testbed.
cluster:
  launcher: slurm
  partition: main
  account: null
  gpus_per_node: 2
  ranks_per_node: ${.gpus_per_node}
  cpus_per_rank: 2
  mem_gb: 8
  time_min: 12:00:00
  interface: null  # such as ib0, where a node's name does not lead to the fast network
  sbatch:  # any other option, by its long name
    qos: null
    exclusive: false
  setup:  # shell lines, run before the job
    - umask 027
    # - module load cuda

stage:
  cache_dir: null  # such as /scratch/local, where the site's own is not found
