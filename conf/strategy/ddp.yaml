# DistributedDataParallel: every rank holds the whole model.
name: ddp
activation_checkpointing: false
find_unused_parameters: false
