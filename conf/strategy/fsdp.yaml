# fully_shard: each parameter is split over the ranks.
name: fsdp
activation_checkpointing: false
