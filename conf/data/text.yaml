# The bytes of data.source, or without one, of Python's standard library. +data.context=64 sets a sample's length.
_target_: workflows.train.datasets.Text
