"""What `@rankwise.workflow` starts: `python -m launchers WORKFLOW_AS_JSON [ARGUMENT ...]`."""

import json
import sys

from launchers.config.workflow import Workflow
from launchers.entry import main

if __name__ == "__main__":
    main(Workflow(**json.loads(sys.argv.pop(1))))
