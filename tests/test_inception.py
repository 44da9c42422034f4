"""FID on the real Inception architecture. The weights are seeded random ones, served from a local file."""

import shutil
import warnings

import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image

import fmlab
from fmlab.evaluation.distances import compute_kernel_distance
from fmlab.evaluation.features import FeatureSpace
from fmlab.files import home
from fmlab.modalities import inception
from fmlab.modalities.image_features import EXTRACTORS
from tests.helpers import TINY, draw_noise_images, write_random_inception_weights

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    return write_random_inception_weights(tmp_path_factory.mktemp("inception"))


@pytest.fixture
def clean_fid_extractor(weights_path, monkeypatch):
    from cleanfid import features, inception_pytorch

    monkeypatch.setattr(inception, "WEIGHTS_URL", weights_path.as_uri())
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(inception_pytorch, "load_state_dict_from_url", lambda *_, **__: torch.load(weights_path))
        return features.build_feature_extractor("legacy_pytorch", CPU, use_dataparallel=False)


def compute_clean_fid_features(images, directory, extractor):
    from cleanfid import fid

    directory.mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image.squeeze()).save(directory / f"{index}.png")
    options = {"mode": "legacy_pytorch", "num_workers": 0, "device": CPU, "verbose": False}
    with warnings.catch_warnings():  # its resizer silences all warnings
        return fid.get_folder_features(str(directory), extractor, **options).astype(np.float64)


def test_urls_are_those_of_clean_fid(monkeypatch):
    from cleanfid import features, inception_pytorch

    def raise_url(local_folder, url):
        raise LookupError(url.replace("stats//", "stats/"))

    assert inception.WEIGHTS_URL == inception_pytorch.FID_WEIGHTS_URL
    assert [inception.get_weights_hash()] == torch.hub.HASH_REGEX.findall(inception.WEIGHTS_URL.split("12-05")[1])
    monkeypatch.setattr(features, "check_download_url", raise_url)
    with pytest.raises(LookupError, match=inception.CIFAR10_STATISTICS_URL):
        features.get_reference_statistics("cifar10", 32, mode=inception.MODE, split="train")


@pytest.mark.parametrize("size, channels", [(32, 3), (320, 1)])
def test_features_equal_those_of_clean_fid(clean_fid_extractor, tmp_path, size, channels):
    images = draw_noise_images(2, size, channels)
    space, random_state = (
        FeatureSpace.choose("inception", fmlab.Pixels((channels, size, size)), CPU),
        torch.get_rng_state(),
    )
    actual = space(images)
    assert torch.equal(random_state, torch.get_rng_state())
    expected = compute_clean_fid_features(images, tmp_path / "images", clean_fid_extractor)
    assert np.abs(actual - expected).max() < 1e-3 * np.abs(expected[0] - expected[1]).max()


@pytest.mark.slow
def test_default_fid_equals_that_of_clean_fid(clean_fid_extractor, tmp_path, monkeypatch):
    from cleanfid import fid

    flow = fmlab.train(draw_noise_images(6, 32), steps=2, net=TINY)
    options = {"metrics": "samples", "n": 6, "nfe": 1, "solver": "euler"}
    scores = fmlab.evaluate(flow, **options)
    real = compute_clean_fid_features(flow.data.train.rows, tmp_path / "real", clean_fid_extractor)
    made = compute_clean_fid_features(flow.sample(6, nfe=1, solver="euler").x, tmp_path / "made", clean_fid_extractor)
    # The distance is the same within the features' span, where sqrtm takes milliseconds.
    basis = scipy.linalg.orth(np.r_[real, made].T)
    statistics = [value for rows in (real @ basis, made @ basis) for value in (rows.mean(0), np.cov(rows.T))]
    sqrtm = scipy.linalg.sqrtm  # SciPy 1.18 dropped the `disp` that clean-fid passes
    monkeypatch.setattr(scipy.linalg, "sqrtm", lambda matrix, disp=True: sqrtm(matrix) if disp else (sqrtm(matrix), 0))
    assert scores.loc["FID", "value"] == pytest.approx(fid.frechet_distance(*statistics), rel=1e-4)
    assert set(scores["mode"]) == {"legacy_pytorch"}

    # Another mode finds neither these scores nor this reference.
    monkeypatch.setattr(inception, "MODE", "other")
    monkeypatch.setitem(EXTRACTORS, "inception", lambda *_: lambda images: images.mean((1, 2)))
    assert fmlab.evaluate(flow, **options).loc["FID", "value"] != scores.loc["FID", "value"]
    assert len(list(home().glob("data/features/*.npz"))) == 2


def test_kid_agrees_with_clean_fid():
    from cleanfid import fid

    generator = np.random.default_rng(0)
    a, b = generator.normal(size=(3000, 16)), generator.normal(0.3, 1, size=(3000, 16))
    kid, error = compute_kernel_distance(a, b)
    assert abs(kid - fid.kernel_distance(a, b, num_subsets=20)) < 2 * error < kid / 4


def test_missing_or_wrong_weights_fail_before_sampling(digits_flow, tmp_path, monkeypatch):
    flow, source = fmlab.load(digits_flow.run), tmp_path / inception.WEIGHTS_URL.rpartition("/")[2]
    flow.field = None
    monkeypatch.setattr(inception, "WEIGHTS_URL", source.as_uri())
    with pytest.raises(OSError, match=f"save it as .*data/inception/{source.name}"):
        fmlab.evaluate(flow, features="inception")
    torch.save({}, source)
    with pytest.raises(OSError, match="invalid hash value"):
        fmlab.evaluate(flow, features="inception")
    assert not list(home().glob("data/inception/*.pth*"))
    shutil.copy(source, home() / "data/inception")
    with pytest.raises(OSError, match="SHA-256 does not start with 6726825d"):
        fmlab.evaluate(flow, features="inception")


def test_cifar10_uses_the_published_statistics(tmp_path, monkeypatch):
    source = tmp_path / "statistics.npz"
    monkeypatch.setattr(inception, "CIFAR10_STATISTICS_URL", source.as_uri())
    split = fmlab.datasets.Split(np.broadcast_to(np.uint8(0), (50_000, 32, 32, 3)), np.zeros(50_000))
    data = fmlab.datasets.Dataset("cifar10", fmlab.Pixels((3, 32, 32)), split, split, "")
    space = FeatureSpace.choose(None, data.units, CPU)
    np.savez(source, mu=np.ones(4), sigma=np.eye(4))
    content = source.read_bytes()
    source.write_bytes(content[:-100])
    with pytest.raises(OSError, match="truncated"):
        space.load_published_moments(data)
    source.write_bytes(content)
    assert space.load_published_moments(data).mean.sum() == 4
