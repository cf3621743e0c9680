slope: 3.0
lr: 0.1
steps: 50
