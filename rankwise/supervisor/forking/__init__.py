"""Starts a sweep's supervisors and ranks by forking servers that a node keeps, so that a trial costs little."""
