"""Call one function of this package with the scale, as in `python -m benchmarks.speed.call plain.train 10`.

A function that returns a number has timed its own work. Any other is timed as a whole process.
"""

import sys
from importlib import import_module

SECONDS_PREFIX = "Seconds of work: "

if __name__ == "__main__":
    module_name, function_name = sys.argv[1].split(".")
    seconds = getattr(import_module(f"benchmarks.speed.{module_name}"), function_name)(int(sys.argv[2]))
    if seconds is not None:
        print(f"\n{SECONDS_PREFIX}{seconds}")
