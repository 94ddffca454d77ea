# Two nodes, with a pipeline stage on each. For a real run, name a real model and your nodes' GPUs.
#   On Slurm:        sbatch examples/cluster/train.sbatch examples/cluster/recipe.yaml
#   Over ssh:        winnow train examples/cluster/recipe.yaml 'cluster.launcher=[ssh, "gpu-{node}"]' cluster.address=HOST
#   On this machine: winnow train examples/cluster/recipe.yaml cluster.launcher=[env]
defaults: smoke

cluster:
  num_nodes: 2
  gpus_per_node: 1
  launcher: slurm

policy:
  megatron_cfg: {pipeline_model_parallel_size: 2}

checkpointing:
  save_period: 5
