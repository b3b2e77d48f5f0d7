"""Counts the timm architectures that `add_stochastic_depth` converts. No weights are made or downloaded.

python -m scripts.count_timm_models [PATTERN]
"""

import argparse
from collections import defaultdict

import timm

import zoo
from scripts.meta_device import meta_device


def refusal(name: str) -> str | None:
    """Why the model is not converted, or None if it is."""
    try:
        with meta_device():
            model = timm.create_model(name)
    except Exception as error:  # Some constructors compute with real tensors.
        return f"not built on the meta device ({type(error).__name__})"
    try:
        zoo.add_stochastic_depth(model, 0.1)
    except zoo.InputError as error:
        return str(error).partition(";")[0]
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the names that match, such as 'regnet*'")
    names = timm.list_models(parser.parse_args().pattern, exclude_filters=zoo.list_models())
    families: dict[str, dict[str, str | None]] = defaultdict(dict)
    for name in names:
        families[timm.models.model_entrypoint(name).__module__.rpartition(".")[2]][name] = refusal(name)
    for family, members in sorted(families.items()):
        reasons = list(members.values())
        print(f"{family}: {reasons.count(None)} of {len(members)}")
        for reason in sorted(filter(None, set(reasons))):
            refused = [name for name in members if members[name] == reason]
            print(f"    {reason}: {', '.join(refused[:8])}{', ...' * (len(refused) > 8)}")
    supported = sum(reason is None for members in families.values() for reason in members.values())
    print(f"timm {timm.__version__}: {supported} of {len(names)} architectures are supported")


if __name__ == "__main__":
    main()
