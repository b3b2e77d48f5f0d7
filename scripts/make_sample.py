"""Makes the embedded sample from the full Fashion-MNIST, by default Debian's dataset-fashion-mnist."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from torchvision.datasets import FashionMNIST

SAMPLE = Path(__file__).resolve().parents[1] / "zoo" / "data" / "sample" / "fashion-mnist.npz"


def first_of_each_class(folder: Path, prefix: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8)[header:]

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]))
    return images[chosen], labels[chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output", type=Path, default=SAMPLE)
    args = parser.parse_args()
    try:
        train_images, train_labels = first_of_each_class(args.source, "train", 800)
        test_images, test_labels = first_of_each_class(args.source, "t10k", 200)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. Install dataset-fashion-mnist, or name a copy with --source.")
    np.savez_compressed(
        args.output,
        version=1,
        classes=np.array(FashionMNIST.classes),
        train_images=train_images,
        train_labels=train_labels,
        test_images=test_images,
        test_labels=test_labels,
    )
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
