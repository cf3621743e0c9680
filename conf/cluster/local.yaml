launcher: local
