"""A library's model gets the pixels of that library's own transform, in a run and in all that comes of it."""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from deployed import CLASSES, as_if_trained
from helpers import ROOT
from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib import cbook
from PIL import Image
from torchvision.transforms._presets import ImageClassification

import mindgap
from mindgap.cli.main import run_command
from mindgap.config.composer import Composer
from mindgap.data.decoding import image_to_array, read_image
from mindgap.data.resize_crop import CROP_MODES, INTERPOLATIONS
from mindgap.data.sources import load_dataset
from mindgap.models.libraries import library_preprocessing
from mindgap.models.preparation import Prepare, crop_fraction, resize_crop_for
from mindgap.run.init_from import resolve_run_config
from mindgap.store.kept import read_kept
from mindgap.store.migrations import upgrade_description
from mindgap.store.predictions import read_predictions

TIMM = ["model=timm/test_resnet", "model.pretrained=false"]
NORMS = {"mean": [0.2, 0.5, 0.7], "std": [0.3, 0.2, 0.4]}
needs_onnx = pytest.mark.skipif(torch.__version__ < "2.7", reason="the ONNX exporter of torch 2.6 cannot write these")
with cbook.get_sample_data("grace_hopper.jpg") as photo:
    PHOTO = Image.open(photo).convert("RGB")


def piece(rng, height, width):
    left, top = rng.integers(0, 200, 2).tolist()
    return PHOTO.crop((left, top, left + 300, top + 300)).resize((width, height))


def write_photos(root, seed=0, grey=False):
    """Files of every kind, and each as a viewer shows it."""
    rng, shown = np.random.default_rng(seed), {}
    for split in ("train", "test"):
        kinds = ["wide.jpg", "tall.png", "small.png", "clear.png", "grey.png", "deep.png", "turned.png", "float.tif"]
        for number, kind in enumerate(kinds):
            path = Path(root, split, CLASSES[number % 3], kind)
            path.parent.mkdir(parents=True, exist_ok=True)
            image = piece(
                rng, *{"wide.jpg": (131, 420), "tall.png": (397, 250), "small.png": (9, 14)}.get(kind, (50, 71))
            )
            seen = image = image.convert("L") if grey or kind[:4] in ("grey", "deep", "floa") else image
            exif = Image.Exif()
            if kind == "clear.png":
                alpha = Image.fromarray((rng.random((50, 71)) < 0.7).astype(np.uint8) * 255)
                seen, image = Image.composite(image, Image.new(image.mode, image.size, "white"), alpha), image.copy()
                image.putalpha(alpha)
            elif kind == "deep.png":
                image = Image.fromarray(np.asarray(image).astype(np.uint16) * 257)
            elif kind == "float.tif":
                image = Image.fromarray(np.asarray(image, np.float32) * 257)
            elif kind == "turned.png":
                image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
            image.save(path, **({"exif": exif} if exif else {}))
            shown[path] = (Image.open(path) if kind == "wide.jpg" else seen).convert("RGB")
    return shown


def own_data(root):
    return ["benchmark=folder", f"data.path={root}", "data.root=root", "tasks=1"]


def timm_transform(settings, **options):
    geometry = {"crop_pct": settings["crop"], **{key: settings[key] for key in ("crop_mode", "interpolation")}}
    norms = {key: settings[key] for key in NORMS}
    return timm.data.create_transform((3, *settings["size"]), **geometry, **norms, **options)


def scores_of(model, files):
    rows = [image_to_array(read_image(file), model.shape, model.resize_crop) for file in files]
    return model(torch.from_numpy(np.stack(rows))).detach()


def serve(file):
    """The scores that the manual's server computes, and what it prints."""
    block = re.search(r"## Serving.*?```python\n(.*?)```", (ROOT / "docs/guides/export.md").read_text("utf-8"), re.S)[1]
    printed = []
    exec(block.replace('"cat.jpg"', repr(str(file))), names := {"print": printed.append})
    return torch.from_numpy(names["scores"]), *printed


def assert_served_alike(folder, files):
    assert run_command(["export", str(folder), "--out", "model.onnx", "--force"]) == 0
    model, (scores, names) = mindgap.load(folder), zip(*map(serve, files), strict=True)
    torch.testing.assert_close(torch.stack(scores), scores_of(model, files), atol=1e-4, rtol=1e-4)
    assert list(names) == model.predict(files)
    return torch.stack(scores)


sides = st.tuples(st.integers(8, 90), st.integers(8, 90))
geometries = {
    "shape": sides,
    "size": st.sampled_from([[24, 24], [33, 33], [20, 31]]),
    "crop": st.sampled_from([0.875, 0.95, 1.0, 1.15]),
    "interpolation": st.sampled_from(INTERPOLATIONS),
}


@pytest.mark.parametrize("mode", CROP_MODES)
@given(**geometries)
@example(shape=(24, 24), size=[24, 24], crop=0.875, interpolation="bicubic")
@example(shape=(12, 90), size=[24, 24], crop=1.0, interpolation="bilinear")
@example(shape=(39, 8), size=[24, 24], crop=0.875, interpolation="lanczos")
def test_files_and_arrays_get_timms_pixels(mode, shape, size, crop, interpolation):
    settings = {"size": size, "crop": crop, "crop_mode": mode, "interpolation": interpolation} | NORMS
    image = piece(np.random.default_rng(shape), *shape)
    expected = timm_transform(settings, normalize=False)(image)
    assert np.array_equal(image_to_array(image, (3, *size), resize_crop_for(settings)), expected)

    # Pillow clips a filter's overshoot between its passes, and the network does not. So leave the filter some room.
    image = image.point(lambda value: 32 + value * 3 // 4)
    expected = timm_transform(settings, normalize=False)(image)
    in_network = Prepare((3, *shape), settings).frame(torchvision.transforms.functional.to_tensor(image)[None])
    assert (in_network[0] * 255 - expected).abs().max() < 1.3  # Pillow rounds after each of its two passes


def test_torchvisions_transforms_are_followed():
    image, checked = piece(np.random.default_rng(0), 150, 211), set()
    for name in torchvision.models.list_models(torchvision.models):
        theirs = torchvision.models.get_model_weights(name).DEFAULT.transforms()
        settings = library_preprocessing("torchvision", name, {})
        if (key := (repr(theirs), repr(settings))) not in checked:
            checked.add(key)
            row = torch.tensor(image_to_array(image, (3, *settings["size"]), resize_crop_for(settings))) / 255
            assert torch.equal(Prepare(row.shape, settings, framed=True)(row[None])[0], theirs(image)), name


def test_a_crop_gives_the_very_size():
    assert all(int(size / crop_fraction(size, to)) == to for size in range(8, 600) for to in range(size, size + 80))


def adopt_and_compare(train, module, transform, options, content=None):
    """The largest differences from the library's scores: of the run's own rows, of `load`, and of the server."""
    shown = write_photos("photos")
    classes = [*CLASSES, *map(str, range(3, list(module.parameters())[-1].numel()))]
    torch.save({"state_dict": module.state_dict(), "classes": classes} | (content or {}), "deployed.pt")
    run = train(*own_data("photos"), *options, "model.pretrained=false", "init=deployed.pt", "steps=0")
    model, kept = mindgap.load(run.folder), read_kept(run.folder).test
    files = [Path("photos", name) for name in kept.index.names]
    assert len(files) == 8
    expected = module.eval()(torch.stack([transform(shown[file]) for file in files])).detach()
    found = model(torch.tensor(kept.inputs)).detach(), scores_of(model, files), assert_served_alike(run.folder, files)
    answers = [line.after for line in read_predictions(run.folder / "predictions.csv")]
    assert answers == model.predict(files) == [classes[row] for row in expected.argmax(dim=1)]
    assert expected.std(dim=0).max() > 1e-2
    return run, [float((scores - expected).abs().max()) for scores in found]


@needs_onnx
def test_an_adopted_model_answers_as_its_checkpoint_states_and_hands_that_on(train):
    torch.manual_seed(0)
    module = as_if_trained(timm.create_model("test_resnet", num_classes=3), torch.randn(8, 3, 40, 40) * 0.3)
    stated = {
        "img_size": 40,
        "crop_pct": 0.8,
        "interpolation": "bicubic",
        "input_size": None,
        "mean": [0.3],
        "std": None,
    }
    transform = timm.data.create_transform(**timm.data.resolve_data_config(stated, model=module))
    run, differences = adopt_and_compare(train, module, transform, TIMM[:1], {"args": argparse.Namespace(**stated)})
    assert max(differences) < 1e-4

    Path("deployed.pt").unlink()
    shown = write_photos("later", seed=1)
    assert run_command(["update", str(run.folder), "later", "--out", "next", "steps=1", "data.root=root"]) == 0
    again = train(*own_data("later"), *TIMM, f"init={run.folder}", "steps=0")
    for folder in (Path("next"), again.folder):
        kept, prepare = read_kept(folder).test, mindgap.load(folder).network.backbone.prepare
        expected = torch.stack([transform(shown[Path("later", name)]) for name in kept.index.names[-8:]])
        assert torch.equal(prepare(torch.tensor(kept.inputs[-8:]) / 255), expected)


@needs_onnx
@pytest.mark.slow
@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_real_weights_answer_as_in_their_library(library, train):
    from huggingface_hub import try_to_load_from_cache
    from safetensors.torch import load_file

    if not isinstance(weights := try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"), str):
        pytest.skip("needs timm/resnet18.a1_in1k in Hugging Face's cache")
    if library == "timm":
        name, module = "timm/resnet18.a1_in1k", timm.create_model("resnet18.a1_in1k")
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    else:
        name, module = "torchvision/resnet18", torchvision.models.resnet18()
        transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    module.load_state_dict(load_file(weights))
    differences = adopt_and_compare(train, module, transform, [f"model={name}"])[1]
    print(f"Largest differences in {library}: {differences}")
    assert max(differences) < 1e-4


def requested(content, *typed):
    torch.save({"state_dict": {"weight": torch.ones(1)}} | content, "deployed.pt")
    model = resolve_run_config(Composer(), ["init=deployed.pt", *typed]).settings.model
    return library_preprocessing(model["_target_"].rpartition("from_")[2], model["name"], model)


def test_torchvisions_script_states_its_transform():
    arguments = argparse.Namespace(val_resize_size=232, val_crop_size=224, interpolation="bicubic", train_crop_size=176)
    settings = requested({"args": arguments}, "model=torchvision/efficientnet_v2_l")
    theirs = ImageClassification(crop_size=224, resize_size=232, interpolation=Image.Resampling.BICUBIC)
    row = torch.tensor(image_to_array(PHOTO, (3, 224, 224), resize_crop_for(settings))) / 255
    assert torch.equal(Prepare(row.shape, settings, framed=True)(row[None])[0], theirs(PHOTO))


def test_the_user_wins_over_the_checkpoint_and_that_over_the_library():
    stated = {"hyper_parameters": {"input_size": (3, 20, 30), "mean": [51, 102, 255], "std": [51] * 3, "crop_pct": 0.9}}
    expected = {"size": [20, 30], "crop": 1, "crop_mode": "center", "interpolation": "bilinear"}
    assert requested(stated, *TIMM, "model.crop=1") == expected | {"mean": [0.2, 0.4, 1], "std": [0.2] * 3}
    tagged = requested({"args": argparse.Namespace(model="resnet18.tv_in1k")}, "model=timm/resnet18")
    assert (tagged["crop"], tagged["interpolation"]) == (0.875, "bilinear")


def test_stored_preprocessing_is_only_numbers_and_words():
    ours = {"exported_by": "mindgap", "format": 3}
    assert requested(ours | {"preprocessing": {"name": "resnet18", "crop": 0.5}}, *TIMM)["size"] == [160, 160]
    with pytest.raises(mindgap.UserError, match="preprocessing is damaged"):
        requested(ours | {"preprocessing": {"mean": {"red": 1}}}, *TIMM)


@needs_onnx
@pytest.mark.parametrize(
    "options",
    [
        ["model.crop_mode=border", "model.input_size=[20,27]", "model.crop=0.9"],
        pytest.param(["model.crop_mode=squash", "model.input_size=24", "model.crop=1.15"], marks=pytest.mark.slow),
        pytest.param(["model.input_size=24", "data.image_size=16"], marks=pytest.mark.slow),
    ],
)
def test_the_server_frames_as_the_run_did(options, train):
    files = list(write_photos("photos"))
    assert_served_alike(train(*own_data("photos"), *TIMM, *options, "steps=2").folder, files[:8])


@needs_onnx
def test_a_grey_model_is_served_and_refuses_colour(train, refusal):
    files, colour = list(write_photos("grey", grey=True)), next(iter(write_photos("colour", seed=1)))
    folder = train(*own_data("grey"), "steps=2").folder
    for name, white, kind in (("one", 1, np.float32), ("byte", 255, np.float32), ("whole", 255, np.int32)):
        Image.fromarray((np.asarray(PHOTO.convert("L")) * (white / 255)).astype(kind)).save(f"{name}.tif")
    assert_served_alike(folder, [*files[:8], *Path().glob("*.tif")])
    assert "has colour" in refusal("update", folder, "colour", "--out", "next", "data.root=root")
    with pytest.raises(mindgap.UserError, match=r"wide\.jpg: The image has colour"):
        mindgap.load(folder).predict(colour)
    with pytest.raises(ValueError, match="has colour"):
        serve(colour)


@pytest.mark.parametrize("model", [["model=resnet18", "model.width=2"], [*TIMM, "model.input_size=16"]])
def test_grey_files_do_not_make_a_model_grey(model, train):
    write_photos("grey", grey=True), write_photos("colour", seed=1)
    folder = train(*own_data("grey"), *model, "data.image_size=16", "steps=2").folder
    assert run_command(["export", str(folder), "--out", "model.safetensors", "--force"]) == 0
    assert run_command(["update", str(folder), "colour", "--out", "next", "steps=1", "data.root=root"]) == 0
    assert np.ptp(read_kept(Path("next")).test.inputs, axis=1).any()
    old, new = (read_predictions(run / "predictions.csv") for run in (folder, Path("next")))
    assert [line.before for line in new[:8]] == [line.after for line in old]
    back = train(*own_data("grey"), *model, "data.image_size=16", "init=next", "steps=0")
    assert mindgap.load(back.folder).shape == (3, 16, 16)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_small_images_are_cached_small_and_framed_exactly(mode):
    rng = np.random.default_rng(0)
    for number in range(6):
        Path("data", CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        piece(rng, 9, 14).convert(mode).save(f"data/{CLASSES[number % 3]}/{number}.png")
    settings = {"size": [64, 64], "crop": 0.9, "crop_mode": "border", "interpolation": "bicubic"} | NORMS
    first, other = (
        load_dataset("folder", Path("root"), Path("data"), resize_crop=resize_crop_for(settings | own))
        for own in ({}, {"crop": 1})
    )
    transform = timm_transform(settings, normalize=False)
    expected = np.stack([transform(Image.open(f"data/{name}").convert("RGB")) for name in first.names])
    assert np.array_equal(first.inputs[np.arange(6)], expected)
    assert np.array_equal(first.inputs[2], expected[2])
    assert first.fingerprint() != other.fingerprint()
    assert max(path.stat().st_size for path in Path("root/cache").glob("*.npy")) < 3000


def test_a_stopped_run_of_format_2_goes_on_stretching(train):
    write_photos("photos")
    options = [*own_data("photos"), *TIMM, "model.input_size=16", "steps=1", "eval.search=false"]
    stretched = train(*options, "model.crop=1.0", "model.crop_mode=stretch", "model.interpolation=bilinear")
    stored = json.loads((stretched.folder / "run.json").read_text()) | {"format": 2}
    stored["config"]["model"]["crop"] = None
    del stored["config"]["model"]["crop_mode"], stored["config"]["model"]["interpolation"]
    Path("stopped").mkdir()
    Path("stopped/run.json").write_text(json.dumps(stored))
    assert upgrade_description(stored, list)["config"]["model"] == stretched.summary["config"]["model"]
    assert train(*options, folder=Path("stopped").absolute()).same_weights(stretched)
    assert not train(*options).same_weights(stretched)
