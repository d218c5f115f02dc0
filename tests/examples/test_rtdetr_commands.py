"""The example's two commands, and how they read a data set. All training shares one program."""

import functools
import json
import re
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

for package in ("huggingface_hub", "PIL", "pycocotools", "safetensors", "sklearn", "tqdm"):
    pytest.importorskip(package)
pytest.importorskip("orbax.checkpoint")  # which also hides the warnings of its import

from PIL import Image  # noqa: E402

from examples.rtdetr import config, detect, digits, evaluate, options, train  # noqa: E402
from examples.rtdetr.data import Split  # noqa: E402
from examples.rtdetr.runs import Run  # noqa: E402

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax.*"),
    pytest.mark.usefixtures("broadcasting"),
    pytest.mark.xdist_group("rtdetr commands"),
]

SIZES = dict.fromkeys(["stem", "encoder_width", "encoder_hidden", "width", "hidden"], 8)
SIZES |= {"stage_widths": (8,) * 4, "stage_depths": (1,) * 4, "fusion_expansion": 1.0}
SIZES |= {"encoder_heads": 2, "heads": 2, "fusion_depth": 0, "layers": 1, "points": 1}
TINY = functools.partial(config.Config, **SIZES, size=64, queries=8, denoising=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, broadcasting):
    """A run with the default data, but few pages of it, and a smaller model. And its command."""
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config, "small", TINY)
        patch.setattr(digits, "write", functools.partial(digits.write, train=6, val=5))
        patch.setattr(train, "recipe", functools.cache(train.recipe))  # a new one would compile
        command = ["--steps", "24", "--save-every", "20", "--batch", "4", "--rate", "0.01"]
        train.main([*command, "--out", str(folder)])
        yield folder, command


def test_training_resumes_to_the_same_weights(trained, tmp_path, capsys):
    folder, command = trained
    shutil.copytree(folder / "20", tmp_path / "20")
    train.main([*command, "--small", "--data", str(folder / "data"), "--out", str(tmp_path)])
    printed = capsys.readouterr()
    assert "from step 20" in printed.out and "24/24" in printed.err
    assert re.search(r"mAP on 5 validation images: 0\.\d{3}", printed.out)
    whole, resumed = (jax.tree.leaves(Run(path).model()) for path in (folder, tmp_path))
    assert all(map(np.array_equal, whole, resumed))


def test_training_lowers_the_loss(trained):
    folder, _ = trained
    batch, losses = Split(folder / "data", "train").batch(range(4), 64), []
    arguments = train.parse([])
    fresh = train.first_model(arguments, Run(folder / "none"), Split(folder / "data", "train"))
    for model in fresh, Run(folder).model():
        optimizer = nnx.Optimizer(model, train.recipe(24, 0.01, 1.0), wrt=nnx.Param)
        model.train()
        losses.append(train.step(*jax.device_put((model, optimizer), jax.devices()[0]), *batch)[2])
    assert losses[1] < 0.95 * losses[0]


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_detect_draws_what_a_run_finds(trained, mode, tmp_path, capsys):
    folder, _ = trained
    Image.new(mode, (50, 30), "white").save(image := tmp_path / "image.png")
    command = [str(image), "--run", str(folder), "--picture", str(tmp_path / "boxes.png")]
    for threshold, count in [("0", 8), ("1", 0)]:
        detect.main([*command, "--threshold", threshold])
        corners = re.findall(
            r"%  \d  from \(\d+, \d+\) to \((\d+), (\d+)\)", capsys.readouterr().out
        )
        assert len(corners) == count and all(int(x) <= 50 and int(y) <= 30 for x, y in corners)
        picture = np.asarray(Image.open(tmp_path / "boxes.png"))
        assert picture.shape == (230, 384, 3) and (picture < 255).any() == bool(count)


def awkward_folder(folder, **changes):
    """Its ids have gaps and start at 0. It has a crowd, an empty box, and one over the edge."""
    boxes = [(0, 90, [10, 5, 20, 10]), (0, 7, [30, 10, 20, 20]), (0, 7, [5, 5, 0, 4])]
    boxes += [(4, 7, [0, 0, 20, 20])]
    contents = {
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": 40, "height": 20} for n in (0, 4, 9)
        ],
        "categories": [{"id": 90, "name": "dog"}, {"id": 7, "name": "cat"}],
        "annotations": [
            {"id": n, "image_id": image, "category_id": category, "bbox": box}
            for n, (image, category, box) in enumerate(boxes)
        ],
    }
    contents["annotations"][-1]["iscrowd"] = 1
    for name in "train", "val", "annotations":
        (folder / name).mkdir(parents=True)
    for split in "train", "val":
        (folder / "annotations" / f"instances_{split}.json").write_text(
            json.dumps(contents | changes)
        )
        for number, mode in (0, "L"), (4, "RGBA"), (9, "P"):
            Image.new(mode, (40, 20), "white").save(folder / split / f"{number}.png")
    return folder


def test_an_awkward_folder(tmp_path):
    split = Split(awkward_folder(tmp_path), "train")
    images, targets = jax.device_get(split.batch([0, 1, 2], 32))
    assert images.shape == (3, 32, 32, 3) and (images == 255).all()
    assert list(split.categories.values()) == ["cat", "dog"]
    assert targets.real.tolist() == [[True, True], [False, False], [False, False]]
    assert targets.labels[0].tolist() == [1, 0]
    assert targets.boxes[0].tolist() == [[0.5, 0.5, 0.5, 0.5], [0.875, 0.75, 0.25, 0.5]]


def test_a_photograph_is_turned_as_a_viewer_shows_it(tmp_path):
    split, exif = Split(awkward_folder(tmp_path), "train"), Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise, which takes the top to the right
    stored = np.repeat(np.uint8([255, 0]), 400).reshape(40, 20)
    Image.fromarray(stored).save(split.paths[0], exif=exif)
    (image,), _ = jax.device_get(split.batch([0], 32))
    assert (image[:, :15] == 0).all() and (image[:, 17:] == 255).all()

    Image.fromarray(stored.T).save(split.paths[0], exif=exif)
    with pytest.raises(ValueError, match=r"0\.png is 20x40 as a viewer shows it"):
        split.batch([0], 32)


def test_an_image_that_cannot_be_used_is_named(tmp_path):
    split = Split(awkward_folder(tmp_path), "train")
    Image.fromarray(np.full((20, 40), 5000, np.uint16)).save(split.paths[0])
    with pytest.raises(ValueError, match=r"0\.png has more than 8 bits"):
        split.batch([0], 32)
    split.paths[1].write_bytes(split.paths[1].read_bytes()[:50])
    with pytest.raises(OSError, match=r"4\.png: .*truncated"):
        split.batch([1], 32)


def test_a_detector_that_is_right_scores_one(tmp_path, monkeypatch):
    """Its best box lies on the crowd, which is not held against it."""
    annotations = [
        {"id": 0, "image_id": 0, "category_id": 90, "bbox": [10, 5, 20, 10]},
        {"id": 1, "image_id": 4, "category_id": 90, "bbox": [0, 0, 40, 20], "iscrowd": 1},
    ]
    split = Split(awkward_folder(tmp_path, annotations=annotations), "val")
    corners = np.tile([0.25, 0.25, 0.75, 0.75], (2, 1, 1))
    scores = iter([np.array([[0.8], [0.9]]), np.array([[0.1], [1.0]])])  # the last is a filler's
    monkeypatch.setattr(
        evaluate, "detect", lambda *_: (next(scores), np.ones((2, 1), int), corners)
    )
    model = nnx.eval_shape(lambda: train.RTDetr(TINY(("cat", "dog")), nnx.Rngs(0)))
    found = list(evaluate.results(model, split, 2))
    assert [result["image_id"] for result in found] == [0, 4, 9]
    assert evaluate.mean_average_precision(found, split) == pytest.approx((1, 1))


def test_other_classes_get_new_heads_and_keep_the_rest(tmp_path, monkeypatch):
    before = train.RTDetr(
        TINY(tuple("abcdefghij"), denoising=2), nnx.Rngs(jax.random.key(0, impl="rbg"))
    )
    monkeypatch.setattr(options, "load_weights", lambda _: nnx.clone(before))
    split = Split(awkward_folder(tmp_path), "train")
    model = train.first_model(train.parse(["--data", str(tmp_path)]), Run(tmp_path / "out"), split)
    fresh = nnx.eval_shape(lambda: train.RTDetr(model.config, nnx.Rngs(0)))
    assert model.config.labels == ("cat", "dog")
    assert [x.shape for x in jax.tree.leaves(model)] == [x.shape for x in jax.tree.leaves(fresh)]
    assert all(map(np.array_equal, *(jax.tree.leaves(m.encoder) for m in (model, before))))


ONE = {"id": 1, "image_id": 0, "category_id": 7, "bbox": [1, 1, 5, 5]}
BAD_DATA = {
    "has no boxes": {"annotations": []},
    "uses category_id 8, but lacks": {"annotations": [ONE | {"category_id": 8}]},
    "train.json has a bbox that is not four": {"annotations": [ONE | {"bbox": []}]},
    "train.json is not in COCO's format.*width": {"images": [{"id": 0, "file_name": "0.png"}]},
    "uses image_id 1, but lacks": {"annotations": [ONE | {"image_id": 1}]},
    r"1 images of .* are missing, such as .*gone": {"images": [{"file_name": "gone.png"}]},
    r"0.png has 9 boxes, but the model has only 8 queries": {"annotations": [ONE] * 9},
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_is_named(trained, message, tmp_path):
    folder = awkward_folder(tmp_path, **BAD_DATA[message])
    with pytest.raises(SystemExit, match=message):
        train.main(["--data", str(folder), "--run", str(trained[0]), "--out", str(folder / "out")])


def test_one_folder_of_weights_has_one_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spellings = "weights", "./weights/", str(tmp_path / "weights")
    assert {train.parse(["--folder", each]).origin for each in spellings} == {"weights"}


def test_bad_options_are_named(trained, tmp_path):
    run, gone = str(trained[0]), str(tmp_path / "gone")
    image, other = f"{run}/data/val/0.png", str(awkward_folder(tmp_path))
    fresh = "--data", f"{run}/data", "--run", run, "--out", str(tmp_path / "out")
    for main, command, message in [
        (train.main, ["--data", gone], "No such file.*gone/annotations/instances_train.json"),
        (train.main, ["--data", other, "--out", run], "other classes. Choose another --out"),
        (train.main, ["--folder", gone, "--out", run], "from random weights. Choose another --out"),
        (train.main, ["--out", run, "--splits", "val", "val"], "on other data. Choose"),
        (train.main, ["--out", run, "--size", "96"], "at --size 64. Choose"),
        (train.main, ["--out", run, "--queries", "9"], "with --queries 8. Choose"),
        (train.main, [*fresh, "--size", "48"], "multiple of 32, but it is 48"),
        (train.main, [*fresh, "--queries", "85"], "room for 84 queries, not 85"),
        (detect.main, [gone, "--run", run], "No such file.*gone"),
        (detect.main, [image, "--run", gone], "gone holds no checkpoint"),
        (detect.main, [image, "--folder", gone], "No such file.*gone/config.json"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(command)
    assert not (tmp_path / "gone").exists()
