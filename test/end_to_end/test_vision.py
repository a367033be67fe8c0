"""ResNet and ViT against transformers, from pixels and from photographs."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hub_models import edit_json, gap
from PIL import Image
from transformers.image_utils import load_image

import presk
from presk.driver.options import Options
from presk.runtime.weights import Weights
from presk.support.diagnostics import PreskError, UsageError
from presk.tune.statistics import collect

RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"
SIZE, CLASSES = 29, 7

_SIZES = {
    "resnet": {"embedding_size": 5, "hidden_sizes": [9, 9, 9, 9], "depths": [2, 1, 1, 1]},
    "vit": {
        "hidden_size": 39,
        "num_attention_heads": 3,
        "num_hidden_layers": 2,
        "intermediate_size": 50,
        "image_size": SIZE,
        "patch_size": 6,
    },
}
_PROCESSORS = {
    "resnet": {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": SIZE},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    },
    "vit": {"feature_extractor_type": "ViTFeatureExtractor", "size": SIZE},
}


def random_model(folder, family, **fields):
    labels = {"id2label": {n: f"thing {n}" for n in range(CLASSES)}}
    config = transformers.AutoConfig.for_model(family, **(_SIZES[family] | labels | fields))
    torch.manual_seed(0)
    network = transformers.AutoModelForImageClassification.from_config(config)
    for name, tensor in network.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2.0)
        elif tensor.is_floating_point():
            tensor.normal_(1.0 if tensor.ndim == 1 and name.endswith("weight") else 0.0, 0.2)
    network.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSORS[family]))
    return folder


def oracle_logits(model, pixels):
    network = transformers.AutoModelForImageClassification.from_pretrained(model).eval()
    with torch.inference_mode():
        return network(torch.as_tensor(pixels)).logits.numpy()


def oracle_pixels(model, paths, family):
    name = {"resnet": "ConvNextImageProcessorPil", "vit": "ViTImageProcessorPil"}[family]
    processor = getattr(transformers, name).from_pretrained(model)
    return processor([load_image(str(path)) for path in paths], return_tensors="np").pixel_values


def some_pixels(count, size=SIZE):
    return np.random.default_rng(count).normal(size=(count, 3, size, size)).astype(np.float32)


def scene(seed, size=(83, 47), mode="RGB"):
    """Smooth patches of colour."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 4), np.uint8)
    bands = [Image.fromarray(coarse[..., n]).resize(size, Image.BICUBIC) for n in range(4)]
    return Image.merge("RGBA", bands).convert(mode)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: random_model(tmp_path_factory.mktemp(family), family) for family in _SIZES}


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    folder, turned = tmp_path_factory.mktemp("photographs"), Image.Exif()
    turned[0x0112] = 6
    scene(0).save(folder / "plain.jpg")
    scene(1, mode="L").save(folder / "grey.png")
    scene(2, mode="RGBA").save(folder / "transparent.png")
    scene(3).save(folder / "rotated.jpg", exif=turned)
    scene(4, mode="RGB").convert("P").save(folder / "palette.gif", transparency=3)
    scene(5).convert("CMYK").save(folder / "printed.jpg")
    scene(6, (1, 1)).save(folder / "dot.bmp")
    scene(7, (1500, 2100), "L").save(folder / "large.jpg")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("family", _SIZES)
def test_logits_are_those_of_transformers_with_the_same_bits_in_any_batch(folders, family):
    pixels = some_pixels(3)
    logits = presk.load(folders[family], threads=2)(pixels)
    assert gap(logits, oracle_logits(folders[family], pixels)) < 1e-4
    assert presk.load(folders[family], threads=1)(pixels[1:2]).tobytes() == logits[1].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("resnet", {"layer_type": "basic", "embedding_size": 9, "depths": [1, 3, 1, 2]}),
        ("resnet", {"downsample_in_bottleneck": True, "downsample_in_first_stage": True}),
        ("resnet", {"hidden_act": "silu", "embedding_size": 9}),
        ("vit", {"qkv_bias": False, "hidden_act": "relu", "patch_size": SIZE}),
    ],
)
def test_variants(family, fields, tmp_path):
    folder, pixels = random_model(tmp_path, family, **fields), some_pixels(2)
    assert gap(presk.load(folder)(pixels), oracle_logits(folder, pixels)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [(RESNET, "resnet"), (VIT, "vit")])
def test_real_models_on_odd_photographs(name, family, photographs, tmp_path):
    scene(8, (10000, 9000), "L").save(huge := tmp_path / "huge.jpg")
    model, paths = presk.load(name), [*photographs, huge]
    with pytest.warns(Image.DecompressionBombWarning):
        expected = oracle_logits(name, oracle_pixels(name, paths, family))
    assert gap(model(model.pixels(paths)), expected) < 1e-4


@pytest.mark.parametrize("family", _SIZES)
def test_odd_photographs_become_the_pixels_of_transformers(folders, family, photographs):
    model = presk.load(folders[family])
    expected = oracle_pixels(folders[family], photographs, family)
    np.testing.assert_array_equal(model.pixels(photographs), expected)
    with Image.open(photographs[-2]) as rotated:
        np.testing.assert_array_equal(model.pixels(rotated)[0], expected[-2])


def test_a_sliver_is_not_enlarged_whole(folders):
    sliver = Image.new("RGB", (1, 3_000_000), (255, 0, 0))
    red = presk.load(folders["resnet"]).pixels(sliver)[0, 0]
    np.testing.assert_allclose(red, (1 - 0.485) / 0.229, rtol=1e-6)


def test_the_command_prints_the_likeliest_labels(cli, folders, photographs, tmp_path):
    folder, (first, second) = folders["vit"], photographs[:2]
    logits = oracle_logits(folder, oracle_pixels(folder, [first, second], "vit"))
    chances = torch.tensor(logits).softmax(-1).numpy()
    best = np.argsort(-chances[0])
    lines = [f"{chances[0, n]:6.1%}  thing {n}" for n in best[:5]]
    assert cli("run", folder, "--image", first).out.splitlines() == lines

    both = ("--image", first, "--image", second, "--top", "99")
    done = cli("run", folder, *both, "--json", "--out", tmp_path / "logits.npy")
    for labels, row in zip(json.loads(done.out)["labels"], chances, strict=True):
        assert [label["number"] for label in labels] == np.argsort(-row).tolist()
    assert gap(np.load(tmp_path / "logits.npy"), logits) < 1e-4
    ((name, chance),) = presk.load(folder).classify(first, top=1)
    assert (name, chance) == (f"thing {best[0]}", pytest.approx(chances[0].max(), 1e-4))


def test_what_is_no_photograph_is_refused(cli, folders, photographs, tmp_path):
    whole = photographs[2].read_bytes()
    for name, contents, words in [
        ("notes.jpg", b"no picture", "notes.jpg is no image"),
        ("empty.png", b"", "empty.png is no image"),
        ("cut.jpg", whole[: len(whole) // 2], "cut.jpg is a damaged image"),
        ("vast.pgm", b"P5 99999 99999 255 ", "vast.pgm has more than the limit"),
        ("absent.png", None, "absent.png: no such file"),
        ("", None, "Is a directory"),
    ]:
        if contents is not None:
            (tmp_path / name).write_bytes(contents)
        done = cli("run", folders["vit"], "--image", tmp_path / name)
        assert (done.code, done.out) == (2, "")
        assert words in done.err


def test_wrong_uses_are_refused(cli, folders, photographs, tmp_path):
    folder, model = folders["vit"], presk.load(folders["vit"])
    (source := tmp_path / "f.psk").write_text("fn f() = real(1)")
    for arguments, words in [
        (("serve", folder, "--prompt", "a"), "classifies images"),
        (("run", source, "--image", photographs[0]), "--image needs a vision model"),
        (("run", folder, "--top", "3"), "--image, which is not given"),
        (("run", folder, "--image", photographs[0], "--text", "a"), "either --text or --image"),
        (("solve", folder, "--budget-kl", "0.1"), "a folder of photographs"),
    ]:
        done = cli(*arguments)
        assert done.code == 2
        assert words in done.err
    with pytest.raises(PreskError, match="30"):
        model(some_pixels(1, 30))
    with pytest.raises(UsageError, match="use classify"):
        model.generate("a")
    with pytest.raises(UsageError, match="a path or an image of Pillow"):
        model.classify(some_pixels(1))


@pytest.mark.parametrize(
    ("file", "fields", "words"),
    [
        ("config.json", {"depths": [1, 1, 1]}, "`depths` = .* a list of 4"),
        ("config.json", {"id2label": {"1": "a"}}, "each class from 0"),
        ("preprocessor_config.json", {"do_center_crop": True}, "do_center_crop"),
        ("preprocessor_config.json", {"image_std": [1, 0, 1]}, "must not be 0"),
        ("preprocessor_config.json", {"image_processor_type": "Other"}, "not implemented"),
    ],
)
def test_a_setting_that_presk_lacks_is_named(folders, photographs, tmp_path, file, fields, words):
    folder = shutil.copytree(folders["resnet"], tmp_path / "model")
    edit_json(folder / file, **fields)
    with pytest.raises(UsageError, match=words):
        presk.load(folder).pixels(photographs[0])


def test_verify_measures_on_a_folder_of_photographs(cli, folders, photographs):
    folder, budget = photographs[0].parent, ("--realize", "bf16", "--threads", "1", "--budget-kl")
    assert cli("verify", folders["vit"], "--data", folder, *budget, "0.1").code == 0
    assert cli("verify", folders["vit"], "--data", folder, *budget, "1e-9").code == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", _SIZES)
def test_a_budget_is_measured_on_a_folder_of_photographs(family, tmp_path):
    wide = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    fields = wide | {"num_hidden_layers": 1} if family == "vit" else {"hidden_sizes": [128] * 4}
    folder = random_model(tmp_path / "model", family, **fields)
    (tmp_path / "photographs").mkdir()
    for n in range(64):
        scene(n).save(tmp_path / "photographs" / f"{n}.png")
    model = presk.load(folder, threads=1, budget_kl=0.01, calibration=tmp_path / "photographs")
    assert 0 < model.certificate["measured"] <= model.certificate["upper95"] <= 0.01
    pixels = model.pixels([scene(n) for n in range(64, 96)])
    exact, found = (
        torch.tensor(each).double().log_softmax(-1)
        for each in (oracle_logits(folder, pixels), model(pixels))
    )
    assert 0 < (exact.exp() * (exact - found)).sum(-1).mean() < 0.02


def test_a_solve_counts_an_image_as_one_position_however_many_rows_it_has(tmp_path):
    (path := tmp_path / "pooled.psk").write_text(
        "fn f(w : ℝ[4, 3], x : ℝ[batch: 2, pixel: 5, 4]) = mean(axis pixel, x · w)", "utf-8"
    )
    batches = [({"x": np.ones((2, 5, 4), np.float32)}, {})] * 3
    (group,) = collect(str(path), Options("f"), Weights({"w": np.ones((4, 3))}), batches, True)
    assert group.positions == 6
