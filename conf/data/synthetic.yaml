# Learnable made-up data: images for model=cnn or with +data.shape=[C,H,W], and otherwise bytes.
_target_: workflows.train.datasets.Synthetic
