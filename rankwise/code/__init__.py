"""The user's code, frozen at submission and thawed on the nodes."""
