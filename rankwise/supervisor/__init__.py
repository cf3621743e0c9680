"""Starts and watches ranks: the supervisor, the hub, and the bootstrap that runs inside a rank."""
