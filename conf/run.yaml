# workflows.run needs nothing but the keys that every workflow has, and these.
args: {}  # +args.NAME=VALUE appends --NAME VALUE to the command
