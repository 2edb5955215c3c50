"""Print the hardware and the versions that a timing or a bug report needs."""

import os
import platform
from importlib.metadata import version

import torch

from benchmarks.speed.clock import DEVICE

LIBRARIES = ("mindgap", "torch", "lightning", "transformers")

if __name__ == "__main__":
    device_name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else DEVICE.type
    print(f"- Device: {device_name}" + (f", with CUDA {torch.version.cuda}" if DEVICE.type == "cuda" else ""))
    instructions = torch.backends.cpu.get_cpu_capability()
    print(f"- CPU: {os.cpu_count()} cores with {instructions}, of which torch uses {torch.get_num_threads()}")
    print(f"- System: {platform.system()} on {platform.machine()}, Python {platform.python_version()}")
    print(f"- Libraries: {', '.join(f'{name} {version(name)}' for name in LIBRARIES)}")
