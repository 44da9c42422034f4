"""Preparation beside bare Pillow, the loader alone, and starting on an ImageNet-sized store.

Argument: a directory of ImageNet's .JPEG files.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

import fmlab
from benchmarks.measure import call_in_new_process, describe_machine, format_spread, read_memory_gb, time_call
from fmlab.datasets.store import StoreWriter
from fmlab.runtime.distributed import Ranks
from fmlab.training.batches import Batches, Examples
from fmlab.training.job import TrainRequest

IMAGENET_IMAGES = 1_281_167
ABOUT = {"name": "noise", "fingerprint": "noise", "classes": [], "mirror": True, "notes": []}


def bare(file: Path) -> bytes:
    return Image.open(file).convert("RGB").resize((64, 64), Image.Resampling.BOX).tobytes()


def prepare(directory: Path, home: Path) -> tuple[float, float]:
    os.environ["FMLAB_HOME"] = tempfile.mkdtemp(dir=home)
    return time_call(lambda: fmlab.open_dataset(directory, size=64, resize="box"))[1], read_memory_gb()


def preparation(originals: list[Path], scratch: Path) -> None:
    for n in (900, 9000):
        (directory := scratch / f"photos-{n}").mkdir()
        for number in range(n):
            (directory / f"{number}.JPEG").symlink_to(originals[number % len(originals)].absolute())
        with multiprocessing.get_context("fork").Pool() as pool:
            pillow = time_call(lambda directory=directory: pool.map(bare, list(directory.iterdir()), 16))[1]
        seconds, memory = call_in_new_process(prepare, directory, scratch)
        print(
            f"prepare {n:,}: {n / seconds:,.0f} images/s, {seconds / pillow:.2f}x Pillow's time, peak {memory:.2f} GB"
        )


def write_store(directory: Path, size: int, n: int, sparse: bool) -> Path:
    block = np.random.default_rng(0).integers(0, 256, (1000, size, size, 3), dtype=np.uint8)
    with StoreWriter(directory, fmlab.Pixels((3, size, size)), 0 if sparse else n) as writer:
        for split in ["held_out"] + ["train"] * (1 if sparse else n // 1000):
            writer.append(split, block, np.zeros(1000))
        if sparse:
            writer.counts["train"] = n
            writer.files["train", "rows"].truncate(n * block[0].size)
            writer.files["train", "labels"].truncate(n * 4)
        writer.finish(**ABOUT)
    return directory


def loader(store: Path) -> list[float]:
    """Images/s over one epoch from a cold disk, then over three warm ones."""
    with (store / "train.rows").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    job, rates = TrainRequest(store, {"batch_size": 256}), []
    steps = len(job.data.train) // 256
    with closing(
        Batches(
            Examples(job.data.train),
            job.data,
            job.resolve_settings(Ranks()),
            fmlab.METHODS["fm-ot"],
            range(256),
            job.device,
        )
    ) as batches:
        for epoch in range(4):
            start = time.perf_counter()
            for step in range(epoch * steps, (epoch + 1) * steps):
                batches.load(step)
            rates.append(steps * 256 / (time.perf_counter() - start))
    return rates


def start(store: Path, asked_at: float) -> str:
    marks = []
    fmlab.train(
        store,
        steps=12,
        batch_size=8,
        net="tiny",
        watch=lambda run: marks.append((time.time(), read_memory_gb("RssAnon"))),
    )
    return f"first step {marks[0][0] - asked_at:.1f} s after launch, holding {max(gb for _, gb in marks):.2f} GB"


def main() -> None:
    print(describe_machine())
    with tempfile.TemporaryDirectory(dir="data") as name:
        scratch = Path(name).absolute()
        os.environ |= {"FMLAB_HOME": str(scratch), "FMLAB_QUIET": "1"}
        preparation(sorted(Path(sys.argv[1]).rglob("*.JPEG")), scratch)
        for size, n in ((128, 44_000), (64, 176_000)):
            cold, *warm = call_in_new_process(loader, write_store(scratch / f"store-{size}", size, n, sparse=False))
            print(
                f"loader, {size} px, {n * size**2 * 3 / 1e9:.1f} GB: "
                f"images/s cold {cold:,.0f}, warm {format_spread(warm, 0)}"
            )
        store = write_store(scratch / "sparse", 128, IMAGENET_IMAGES, sparse=True)
        print(f"{IMAGENET_IMAGES:,} images of 128 pixels:", call_in_new_process(start, store, time.time()))


if __name__ == "__main__":
    main()
