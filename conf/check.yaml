check:
  imports: []  # modules that every node must be able to import, besides torch
  paths: []  # paths that every node must have
  megabytes: 16  # the size of the all-reduce
  max_skew_s: 5
