"""`torch.hub.load(REPOSITORY, NAME, **options)` is `zoo.create_model(NAME, **options)`."""

dependencies = [
    "torch",
    "torchvision",
    "timm",
    "huggingface_hub",
    "safetensors",
    "filelock",
    "pydantic",
    "tqdm",
    "yaml",
]


def _publish() -> None:
    """Inside a function, because torch.hub lists every public callable of this file as a model."""
    from functools import partial

    import zoo

    for name in zoo.list_models():
        globals()[name] = entry = partial(zoo.create_model, name)
        entry.__doc__ = f"zoo.create_model({name!r}, ...)\n\n{zoo.create_model.__doc__}"


_publish()
