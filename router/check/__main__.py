"""Checks that the router's gradients are exact on this job's devices and backend, and times it beside stock DDP.

    torchrun --nproc-per-node gpu -m router.check

Start it as you start your training. It prints a table, and exits with 1 if a check fails or hangs.
"""

import argparse
import math
import os
import signal
import sys
import warnings

import torch
import torch.distributed as dist

from .report import FAILED
from .runner import Runner


def _device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    return torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())


def _backend(device: torch.device) -> str:
    """NCCL takes only one rank for each GPU."""
    if device.type == "cpu" or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.accelerator.device_count():
        return "gloo"
    return dist.get_default_backend_for_device(device)


def main() -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kinds = ["cpu"] if accelerator is None or accelerator.type == "mps" else [accelerator.type, "cpu"]
    parser = argparse.ArgumentParser("router.check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    parser.add_argument("--device", choices=kinds, default=kinds[0], help="[%(default)s]")
    parser.add_argument("--backend", help="as for init_process_group [nccl with a GPU for each rank, otherwise gloo]")
    parser.add_argument("--timeout", type=float, default=20, metavar="SECONDS", help="for each check [%(default)s]")
    args = parser.parse_args()
    if not 0 < args.timeout < math.inf:
        parser.error(f"--timeout must be a positive number of seconds, not {args.timeout:g}")
    warnings.simplefilter("ignore")  # Stock DDP's advice on its own options.
    device = _device(args.device)
    runner = Runner(device, args.backend or _backend(device), args.timeout)

    def stop(number: int, _: object) -> None:
        cause = ", as the launcher does when another rank has died" if number == signal.SIGTERM else ""
        runner.interruption = runner.interruption or f"stopped by {signal.Signals(number).name}{cause}"

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    report = runner.run()
    if runner.rank == 0:
        print(report.markdown(), *[report.json()] * args.json, sep="\n", flush=True)
    if runner.interruption:
        sys.stderr.flush()
        os._exit(1)
    return int(bool(report.named(FAILED)))


if __name__ == "__main__":
    sys.exit(main())
