"""`peers.py NAME ARGUMENTS_AS_JSON` runs a module of `baselines`, and prints its result as JSON.

Only that module is imported, so that no other library counts towards its peak memory.
"""

import json
import sys
from importlib import import_module

if __name__ == "__main__":
    name, arguments = sys.argv[1:]
    baseline = import_module(f"baselines.{name.replace('-', '_')}")
    print(json.dumps(baseline.main(**json.loads(arguments))))
