import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedfrag import FedfragError, Settings
from fedfrag.data import cache, decoding, images
from fedfrag.data.reading import read_dataset

SIZED = Settings(image_size=28, channels=1)


@pytest.fixture
def folder(class_folders, monkeypatch, tmp_path):
    monkeypatch.setenv("FEDFRAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "FEWEST_FILES", 10)
    return shutil.copytree(class_folders, tmp_path / "images")


@pytest.fixture
def opened(monkeypatch):
    names, real = [], decoding.opened
    monkeypatch.setattr(decoding, "opened", lambda source: names.append(source.name) or real(source))
    return names


def pixels(folder):
    return read_dataset(folder, SIZED).images.pixels


def test_only_changed_files_are_decoded_again(folder, opened):
    first = np.array(pixels(folder))
    opened.clear()
    np.testing.assert_equal(pixels(folder), first)
    assert not opened

    changed, removed = sorted(folder.glob("bag/*"))[:2]
    times = changed.stat()
    Image.new("L", (28, 28), 7).save(changed)
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    removed.unlink()
    np.testing.assert_equal(pixels(folder), np.r_[np.full_like(first[:1], 7), first[2:]])
    assert opened == [changed.name] and len(list(Path("cache").rglob("*.npy"))) == 1


def test_a_bad_file_is_named_each_time_and_the_rest_are_kept(folder, opened):
    (folder / "bag/bad.png").write_text("no")
    for _ in range(2):
        opened.clear()
        with pytest.raises(FedfragError, match=r"bad\.png"):
            pixels(folder)
    assert opened == ["bad.png"]


def test_the_cache_is_private_and_goes_with_its_source(folder, class_folders):
    pixels(folder)
    assert Path("cache/decoded").stat().st_mode & 0o077 == 0
    shutil.rmtree(folder)
    pixels(class_folders)
    assert len(list(Path("cache").rglob("*.npy"))) == 1


def test_processes_and_mapped_files_give_the_same_pixels(folder, monkeypatch):
    files = sorted(folder.rglob("*.png"))
    plain = decoding.decode(files, SIZED)
    monkeypatch.setattr(images, "_MAPPED_ABOVE", 1000)
    monkeypatch.setattr(images, "_COPIED_AT_ONCE", 5000)
    many = decoding.decode(files * 84, SIZED)
    some = images.taken(many, np.arange(len(many)) >= 83 * len(files))
    assert isinstance(some, np.memmap)
    np.testing.assert_equal(some, plain)
