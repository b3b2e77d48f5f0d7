"""Small generated data sets, each of which needs another kind of network.

    python benchmarks/generated.py NAME FOLDER

writes train/ and test/, each with a folder for each class. A generator takes a random generator and a label, and gives
one image with values from 0 to 1.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image


def _grid(size):
    return np.mgrid[:size, :size] / (size - 1)


def _noise(rng, size, slope=1.0, stretch=1.0, angle=0.0):
    """Gaussian noise whose spectrum falls with `slope`, stretched along `angle`."""
    y, x = np.meshgrid(*[np.fft.fftfreq(size)] * 2, indexing="ij")
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    spectrum = (np.hypot(along * stretch, across) + 1 / size) ** -slope
    field = np.fft.ifft2(np.fft.fft2(rng.normal(size=(size, size))) * spectrum).real
    return (field - field.mean()) / field.std()


def calls(rng, label, size=32):
    """Spectrograms of a call that rises, falls, arches or warbles, high or low. Position and direction both matter."""
    pitch, time = _grid(size)
    t = (time - rng.uniform(0.35, 0.65)) / rng.uniform(0.2, 0.35)
    contour = [t, -t, 1.5 * t**2 - 0.7, 0.6 * np.sin(5 * t)][label % 4] * rng.uniform(0.05, 0.12)
    centre = (0.35, 0.65)[label // 4] + rng.normal(0, 0.06)
    call = np.exp(-(((pitch - centre - contour) / 0.035) ** 2)) * (abs(t) < 1) * rng.uniform(0.15, 0.4)
    hum = np.exp(-(((pitch - rng.uniform()) / 0.03) ** 2)) * rng.uniform(0, 0.2)
    return 0.3 + call + hum + 0.08 * _noise(rng, size, 0.3)


def flaws(rng, label, size=48):
    """A brushed surface with no flaw, or a small scratch, pit, blister, ring or cross anywhere on it."""
    y, x = (axis * size - rng.uniform(7, size - 7) for axis in _grid(size))
    angle, length = rng.uniform(0, np.pi), rng.uniform(3, 6)
    u, v, r = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle), np.hypot(x, y)
    line, spot = np.exp(-(v**2)) * (abs(u) < length), np.exp(-((2 * r / length) ** 2))
    cross = np.maximum(line, np.exp(-(u**2)) * (abs(v) < length))
    flaw = [0 * r, -line, -spot, spot, -np.exp(-((r - 0.7 * length) ** 2)), -cross][label]
    surface = 0.05 * _noise(rng, size, 0.7, 4, rng.uniform(0, np.pi)) + rng.normal(0, 0.03, r.shape)
    return rng.uniform(0.4, 0.6) + surface + rng.uniform(0.12, 0.3) * flaw


def fabrics(rng, label, size=32):
    """Textures that differ a little in roughness and grain, at any angle."""
    field = _noise(rng, size, 0.6 + 0.22 * (label % 4), (1, 1.8)[label // 4], rng.uniform(0, np.pi))
    return rng.uniform(0.4, 0.6) + rng.uniform(0.06, 0.16) * field


def boards(rng, label, size=64):
    """Circuit boards with nine parts, of which one, or none, is missing. Only the place tells which."""
    y, x = (axis + rng.normal(0, 0.025) for axis in _grid(size))
    image = np.array([0.15, 0.4, 0.2]) * rng.uniform(0.7, 1.3) + 0.07 * _noise(rng, size, 1.2)[..., None]
    for place in {*range(9)} - {label}:
        row, column = 0.25 + 0.25 * np.array(divmod(place, 3)) + rng.normal(0, 0.02, 2)
        image[(abs(y - row) < rng.uniform(0.02, 0.05)) & (abs(x - column) < 0.05)] += rng.uniform(0.03, 0.3, 3)
    return image + rng.normal(0, 0.1, image.shape)


def cells(rng, label, size=40):
    """Stained cells whose nucleus has one to four lobes, with or without granules."""
    y, x = (axis - 0.5 + rng.normal(0, 0.06) for axis in _grid(size))
    body = np.hypot(x, y) + 0.015 * _noise(rng, size, 2.5) < rng.uniform(0.3, 0.4)
    lobes, turn = label % 4 + 1, rng.uniform(0, 2 * np.pi)
    angles = turn + 2 * np.pi * np.arange(lobes) / lobes + rng.normal(0, 0.3, lobes)
    reach = rng.uniform(0.08, 0.16, lobes)
    distance = np.hypot(x[..., None] - reach * np.cos(angles), y[..., None] - reach * np.sin(angles)).min(-1)
    nucleus = distance + 0.015 * _noise(rng, size, 2) < rng.uniform(0.13, 0.17) / lobes**0.4
    granules = body & (rng.random(body.shape) < (0.005, 0.04)[label // 4])
    stain = 0.2 * body + 0.35 * nucleus + 0.2 * granules + 0.05 * _noise(rng, size)
    return 0.9 - stain[..., None] * np.array([0.8, 1.1, 0.5]) * rng.uniform(0.7, 1.2, 3)


# Each generator, and its number of classes.
SETS = {"calls": (calls, 8), "flaws": (flaws, 6), "fabrics": (fabrics, 8), "boards": (boards, 10), "cells": (cells, 8)}


def arrays(name, count, seed):
    """`count` images as bytes, with the classes in turn, and their labels."""
    (draw, classes), rng = SETS[name], np.random.default_rng(seed)
    labels = np.arange(count) % classes
    return (np.stack([draw(rng, label) for label in labels]).clip(0, 1) * 255).round().astype(np.uint8), labels


def write(name, folder, train=1600, test=2000):
    for seed, (split, count) in enumerate({"train": train, "test": test}.items()):
        for index, (image, label) in enumerate(zip(*arrays(name, count, seed), strict=True)):
            Path(folder, split, str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(Path(folder, split, str(label), f"{index}.png"))
    return Path(folder)


if __name__ == "__main__":
    write(*sys.argv[1:3])
