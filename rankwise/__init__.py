"""Run, watch and diagnose multi-node jobs. Every rank imports this file, so it imports nothing."""
