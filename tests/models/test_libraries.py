"""The loaded model is the deployed one, and goes back to its library as it came."""

import zlib

import pytest
import torch
from deployed import CLASSES, SAVERS, adopted, as_if_trained, images, library_model
from helpers import load_initial
from torchvision.transforms import functional

from mindgap import UserError
from mindgap.models.adopted import from_timm

# name:size. Heads: a convolution with a ReLU, a plain one, two heads, NormMlp; and a ViT away from its own size.
QUICK = "torchvision/squeezenet1_1:32 timm/dla46_c:32 timm/deit_tiny_distilled_patch16_224:32 timm/test_convnext:32"
TORCHVISION = """alexnet:64 convnext_tiny:32 densenet121:32 efficientnet_b0:32 efficientnet_v2_s:32 googlenet:64
    inception_v3:96 maxvit_t:224 mnasnet0_5:32 mobilenet_v2:32 mobilenet_v3_small:32 regnet_x_400mf:32 regnet_y_400mf:32
    resnet18:32 resnext50_32x4d:32 shufflenet_v2_x0_5:32 squeezenet1_0:32 swin_t:32 swin_v2_t:32 vgg11_bn:32 vit_b_32:64
    wide_resnet50_2:32"""
TIMM = """test_vit:64 test_vit3:64 test_byobnet:32 test_efficientnet:32 test_nfnet:32 test_resnet:32 test_mambaout:32
    deit3_small_patch16_224:32 pit_ti_distilled_224:64 levit_128s:224 levit_conv_128s:224 efficientformer_l1:224
    efficientformerv2_s0:224 swiftformer_xs:64 repvit_m0_9:32 crossvit_tiny_240:240 volo_d1_224:64 dpn48b:32
    mobilenetv3_small_050:32 mobilenetv4_conv_small_050:32 ghostnet_050:32 repghostnet_050:32 lcnet_035:32
    convnext_atto:32 convnextv2_atto:32 inception_next_atto:32 edgenext_xx_small:64 efficientvit_b0:64
    efficientvit_m0:224 tiny_vit_5m_224:224 fastvit_t8:64 mobilevit_xxs:64 mobileone_s0:32 hgnetv2_b0:64
    poolformer_s12:32 caformer_s18:32 coat_lite_tiny:64 convit_tiny:224 xcit_nano_12_p16_224:32 cait_xxs24_224:32
    eva02_tiny_patch14_224:56 mixer_s32_224:64 gmlp_ti16_224:32 pvt_v2_b0:32 visformer_tiny:224 maxvit_pico_rw_256:64
    swin_tiny_patch4_window7_224:64 hrnet_w18_small:32 rexnet_100:32 regnety_002:32 legacy_seresnet18:32
    resnetv2_18:32 ese_vovnet19b_slim_dw:64 selecsls42:64 starnet_s050:32 fasternet_t0:32 shvit_s1:64"""
WIDE = [f"torchvision/{name}" for name in TORCHVISION.split()] + [f"timm/{name}" for name in TIMM.split()]


@pytest.mark.parametrize("case", [*QUICK.split(), *(pytest.param(case, marks=pytest.mark.slow) for case in WIDE)])
@torch.no_grad()
def test_scores_are_the_librarys(case, tmp_path):
    name, size, seed = case.split(":")[0], int(case.split(":")[1]), zlib.crc32(case.encode())
    torch.manual_seed(seed)
    module, mean, std = library_model(name, size, num_classes=3)
    inputs = images(3, size)
    normalised = functional.normalize(inputs, mean, std)
    expected = as_if_trained(module, normalised)(normalised)
    assert expected.std(dim=1).max() > 1e-3 * expected.abs().max()
    SAVERS[seed % len(SAVERS)](module, tmp_path / "deployed.pt")

    network = adopted(name, size, ["dog", "cow", "ant"])
    load_initial(network, tmp_path / "deployed.pt", CLASSES)
    (tmp_path / "deployed.pt").unlink()
    scores, close = network(inputs), {"rtol": 0, "atol": 1e-4 * float(expected.abs().max())}
    assert network.classes == ["dog", "cow", "ant", "bee"]
    torch.testing.assert_close(scores[:, [2, 3, 1]], expected, **close)
    assert (scores[:, 0] <= scores[:, 1:].amax(dim=1)).all()

    arguments = {k: v for k, v in network.backbone.origin.arguments.items() if k != "img_size"}
    again = library_model(name, size, num_classes=4, **arguments)[0]
    again.load_state_dict(
        network.backbone.module_with_head(network.head.weight, network.head.bias).state_dict(), strict=True
    )
    torch.testing.assert_close(again(normalised), scores, **close)


def test_a_crop_is_torchvisions():
    settings = {"input_size": 28, "mean": [0, 0.5, 1], "std": [1, 2, 3], "crop": 0.875, "interpolation": "bilinear"}
    inputs, backbone = images(2, 50), from_timm((3, 50, 50), "test_resnet", False, **settings)
    expected = functional.center_crop(functional.resize(inputs, [32]), [28])
    torch.testing.assert_close(backbone.prepare(inputs), functional.normalize(expected, [0, 0.5, 1], [1, 2, 3]))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("resnet18.a1_in1kk", {}, "no weights tagged a1_in1kk. Its tags: .*a1_in1k"),
        ("resnet19", {}, "no such model"),
        ("google/vit-base-patch16-224", {}, "Hugging Face's transformers, keep your own training loop"),
        ("bert-base-uncased", {}, "Hugging Face's transformers, keep your own training loop"),
        ("test_resnet", {"mean": [0.5]}, "model.mean"),
        ("test_resnet", {"crop": 1.5}, "model.crop"),
    ],
)
def test_a_mistake_is_named(name, options, words):
    with pytest.raises(UserError, match=words):
        from_timm((3, 8, 8), name, pretrained=False, **options)


def test_a_folder_of_a_transformers_model_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["ViTForImageClassification"], "model_type": "vit"}')
    with pytest.raises(UserError, match="Hugging Face's transformers"):
        from_timm((3, 8, 8), f"local-dir:{tmp_path}")
