# FullyShardedDataParallel: each block's parameters are joined into one flat tensor, which is split over the ranks.
name: fsdp_flat
activation_checkpointing: false
