"""Teach a trained model new digits through an adapter on its frozen backbone. Then load the result, and export it.

The adapter is the part in plugins/adapter.py.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

import mindgap

plugin_folder = Path(__file__).parent / "plugins"
common = ["benchmark=split_mnist", "model.hidden=[64]", "logger=none"]

# This stands in for your trained model. It knows the first four digits.
base = mindgap.train([*common, "strategy=er", "tasks=2", "steps=50"], folder="outputs/adapter/base")

# `steady` predicts with a moving average of the weights, and the adapter's weights are averaged too.
settings = [*common, "strategy=steady", "parts=adapter", "freeze=true", f"init={base.folder}"]
settings += ["tasks=3", "steps=[0,0,100]"]
try:
    # This time limit stops the run after its first step, only to show that it resumes.
    mindgap.train([*settings, "max_time=0.001"], folder="outputs/adapter/tuned", config_dir=plugin_folder)
except mindgap.Interrupted as stop:
    print(stop)
tuned = mindgap.train(settings, folder="outputs/adapter/tuned", config_dir=plugin_folder)
print("Final accuracy on each task:", tuned.metrics["final_acc_per_task"])

# Loading builds the adapter again, so its class has to be importable. The exported file needs no code of yours.
model = mindgap.load(tuned.folder)
export = ["mindgap", "export", str(tuned.folder), "--out", "outputs/adapter/model.pt2"]
subprocess.run(export, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join([str(plugin_folder), *sys.path])})

images = torch.rand(4, *model.shape)
exported = torch.export.load("outputs/adapter/model.pt2").module()
print("The exported model gives the same scores:", torch.allclose(exported(images), model(images), atol=1e-5))
