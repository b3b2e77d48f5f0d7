"""Measures the data loader's speed, and its memory at 10,000 and 100,000 files. Linux only.

python -m benchmarks.data_loading speed
python -m benchmarks.data_loading memory
"""

import argparse
import contextlib
import dataclasses
import io
import itertools
import multiprocessing
import os
import statistics
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from zoo.data import Augment, Data, Split, eval_batches, load_data, steps_per_epoch, to_device, train_batches
from zoo.data.stores import MemoryStore
from zoo.errors import InputError

BATCH = 128
CLASSES = 100


def jpeg(width: int, height: int) -> bytes:
    """Smooth colours with grain, which compress about as a photograph does."""
    rng = np.random.default_rng(0)
    smooth = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((width, height))
    pixels = (np.asarray(smooth) + rng.normal(0, 12, (height, width, 3))).clip(0, 255).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def unique(content: bytes, number: int) -> bytes:
    """The same picture in other bytes of one size: the hardest case for the search for copies."""
    return content + number.to_bytes(4, "big")


def write_folder(root: Path, count: int, content: bytes) -> None:
    for number in range(count):
        folder = root / f"n{number % CLASSES:08}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{folder.name}_{number}.JPEG").write_bytes(unique(content, number))


def write_shards(root: Path, count: int, content: bytes) -> None:
    for first in range(0, count, 10_000):
        with tarfile.open(root / f"train-{first:06}.tar", "w") as archive:
            for number in range(first, min(first + 10_000, count)):
                for extension, payload in (("jpg", unique(content, number)), ("cls", b"%d" % (number % CLASSES))):
                    info = tarfile.TarInfo(f"n{number % CLASSES:08}_{number}.{extension}")
                    info.size = len(payload)
                    archive.addfile(info, io.BytesIO(payload))


def megabytes() -> float:
    """The heap of this process and its workers, without mapped files. A page that they share counts once."""
    pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:")) * 1024 / 1e6


def measure_memory(source: str) -> str:
    before, start = megabytes(), time.perf_counter()
    data = load_data(source)
    seconds, sizes = time.perf_counter() - start, [megabytes()]
    with contextlib.closing(train_batches(data, data.train, batch_size=BATCH, seed=0, workers=2)) as batches:
        for steps in (20, steps_per_epoch(data.train, BATCH)):
            for _ in range(steps):
                next(batches)
            sizes.append(megabytes())
    start = time.perf_counter()
    load_data(source)
    times = f"{seconds:.1f} s | {time.perf_counter() - start:.1f} s"
    return " | ".join([times, *(f"{size - before:.1f} MB" for size in sizes)])


def memory() -> None:
    print("| Source | Images | First opening | Second | Opened | After 20 steps | An epoch later |")
    for (kind, write), count in itertools.product((("Folder", write_folder), ("Shards", write_shards)), (10**4, 10**5)):
        with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
            os.environ["ZOO_DATA"] = cache
            write(Path(root), count, jpeg(32, 32))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                print(f"| {kind} | {count:,} | {fresh.submit(measure_memory, root).result()} |", flush=True)


def measure_speed(label: str, data: Data, steps: int, augment: Augment) -> None:
    batches = train_batches(data, data.train, batch_size=BATCH, seed=0, augment=augment, workers=0)
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        to_device(next(batches), data, "cpu")
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    print(f"| {label} | {1000 * median:.1f} ms | {BATCH / median:,.0f} |", flush=True)


def speed() -> None:
    print(f"| Images | A batch of {BATCH} | Images a second |")
    measure_speed("The sample", load_data(), 500, Augment())
    resized = load_data(image_size=32, channels=3)
    noise = MemoryStore(np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8), np.zeros(50_000))
    like_cifar = dataclasses.replace(resized, train=Split("train", noise, np.arange(50_000)))
    measure_speed("Noise of CIFAR's shape, in memory", like_cifar, 500, Augment())
    measure_speed("The sample, resized to 32 px RGB", resized, 50, Augment())
    measure_speed("The sample with RandAugment", load_data(), 50, Augment(rand_augment="rand-m9-n2-mstd0.5"))
    for write, (width, height) in itertools.product((write_folder, write_shards), ((32, 32), (500, 375))):
        with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
            os.environ["ZOO_DATA"] = cache
            write(Path(root), 500, content := jpeg(width, height))
            label = f"{write.__name__.removeprefix('write_')}, {width}x{height} JPEG of {len(content) // 1000} kB"
            measure_speed(label, load_data(root), 7, Augment())
    with tempfile.TemporaryDirectory() as root:
        write_folder(Path(root, "train"), 2, jpeg(32, 32))
        Path(root, "val", "n00000000").mkdir(parents=True)
        Image.new("1", (12_000, 12_000)).save(Path(root, "val", "n00000000", "huge.png"))
        data, start = load_data(root), time.perf_counter()
        try:
            list(eval_batches(data, data.val, batch_size=1))
        except InputError:
            print(f"A 144-megapixel PNG is refused in {1000 * (time.perf_counter() - start):.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    {"speed": speed, "memory": memory}[parser.parse_args().what]()
