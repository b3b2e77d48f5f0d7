"""A part of an image folder, for the benchmarks on few images."""

from pathlib import Path


def subset(source: Path, per_class: int, folder: Path) -> Path:
    """Links to the first training images of each class, and to the whole test split."""
    if not folder.exists():
        for images in (source / "train").iterdir():
            (folder / "train" / images.name).mkdir(parents=True)
            for image in sorted(images.iterdir())[:per_class]:
                (folder / "train" / images.name / image.name).symlink_to(image.resolve())
        (folder / "test").symlink_to((source / "test").resolve())
    return folder
