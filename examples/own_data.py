"""Train on images with one folder for each class, then load the trained model and classify an image file."""

import subprocess
from pathlib import Path

from digits import rotated_digits
from torchvision.transforms.functional import to_pil_image

import mindgap

# Write 1,000 digits as images/CLASS/NUMBER.png. They stand in for your images.
_, test_sets = rotated_digits([0])
inputs, labels = test_sets[0]
for number, (pixels, label) in enumerate(zip(inputs, labels, strict=True)):
    class_folder = Path(f"images/digit {label}")
    class_folder.mkdir(parents=True, exist_ok=True)
    to_pil_image(pixels.view(28, 28)).save(class_folder / f"{number}.png")

# `inspect` shows how mindgap reads the data and splits it into tasks. `train` takes the same settings.
settings = ["benchmark=folder", "data.path=images", "model=mlp", "steps=60"]
subprocess.run(["mindgap", "inspect", *settings], check=True)
subprocess.run(["mindgap", "train", *settings, "strategy=steady", "hydra.run.dir=outputs/own_data"], check=True)

model = mindgap.load("outputs/own_data")
print(model.predict(["images/digit 0/0.png"]))
