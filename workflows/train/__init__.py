"""The reference trainer. The submitter imports this file and `config`, so neither may import torch."""
