"""Times every contender in one interleaved run, and prints Markdown.

torchrun --standalone --nproc-per-node 2 -m benchmarks.speed [WORK ...]
"""

import argparse
import gc
import json
import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.speed import depth, gates, sharded, supernet, trainer, ungated
from benchmarks.speed.timing import Bench
from zoo.costs.setups import Setup, hardware
from zoo.job.launch import keep_freed_memory

TINY_SPACE = "{widths: [8], depths: [2], strides: [2], kernels: [3], expansions: [2, 3], stem: 8, head: 16}"
HEADLINE = ("weights", "fixed", "experts", "gates")
USUAL = (
    *("weights", "kernels", "candidates", "architecture", "resnet", "convnext", "vit"),
    *("gates", "fixed", "experts", "sharded", "trainer"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"{', '.join(USUAL)} [these], compiled, headline")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, help="for each rank [by work]")
    parser.add_argument("--image-size", type=int, help="[by work]")
    parser.add_argument("--space", default="imagenet")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="toy models, to check that it runs")
    parser.add_argument("--json", type=Path, help="also write the ratios to this file")
    args = parser.parse_args()
    create = supernet.creator(TINY_SPACE if args.tiny else args.space)
    works = {
        "weights": (supernet.weights, create),
        "kernels": (supernet.kernels, create),
        "candidates": (supernet.candidates, create),
        "architecture": (supernet.architecture, create),
        "compiled": (supernet.compiled, create),
        "resnet": (depth.resnet, "sd_resnet20" if args.tiny else "sd_resnet110"),
        "convnext": (depth.converted, "test_convnext" if args.tiny else "convnext_atto"),
        "vit": (depth.converted, "test_vit" if args.tiny else "vit_tiny_patch16_224"),
        "gates": (gates.cost, 40 if args.tiny else 600),
        "fixed": (ungated.fixed, "test_resnet" if args.tiny else "resnet18"),
        "experts": (ungated.experts, 8 if args.tiny else 256),
        "sharded": (sharded.layerdrop, 8 if args.tiny else 192),
        "trainer": (trainer.share, TINY_SPACE if args.tiny else "small"),
    }
    names = [each for name in args.works or USUAL for each in (HEADLINE if name == "headline" else [name])]
    if unknown := set(names) - works.keys():
        parser.error(f"no such work: {', '.join(sorted(unknown))}")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    shares_gpus = gpus < int(os.environ["LOCAL_WORLD_SIZE"])  # Which NCCL does not allow.
    dist.init_process_group("gloo" if shares_gpus else "nccl")
    keep_freed_memory()  # For all contenders alike.
    warnings.filterwarnings("ignore", ".*broadcast_buffers")  # Its successor is not in torch 2.11.
    if dist.get_rank() == 0:
        ranks = f"{dist.get_world_size()} ranks over {dist.get_backend()}, {torch.get_num_threads()} thread(s) each"
        print(f"{ranks}, {args.steps} steps; {hardware(Setup(device))}")
    bench, ratios = Bench(device, args.steps, args.bf16, args.batch_size, args.image_size), {}
    for name in names:
        torch.manual_seed(dist.get_rank())
        ratios[name] = works[name][0](bench, works[name][1])
        gc.collect()
    if bench.headlines and dist.get_rank() == 0:
        rows = (f"| {name} | {value} |" for name, value in bench.headlines.items())
        print("\n### Headlines\n", "| Comparison | Ratio (quartiles) |", "|---|---|", *rows, sep="\n")
    if args.json and dist.get_rank() == 0:
        args.json.write_text(json.dumps(ratios, indent=1) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
