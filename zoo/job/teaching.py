"""Opens a run's teacher: the model that `--teacher` names, or the whole model that the run has pruned."""

from pathlib import Path

from router.handshake import local_models
from zoo.data import Data
from zoo.deploy.runtime import OnnxModel
from zoo.errors import InputError, naming
from zoo.exits import without_exits
from zoo.factory import create_model
from zoo.inference.classes import match
from zoo.inference.saved import local_path, open_classifier
from zoo.runs.folder import WHOLE
from zoo.tasks.teacher import Teacher
from zoo.util.console import Console


def named_teacher(name: str, data: Data, console: Console) -> Teacher:
    """A name stands for its published weights."""
    with naming("--teacher"), local_models():
        model = without_exits(open_classifier(name, pretrained=local_path(name, False) is None).model)
        if isinstance(model, OnnxModel):
            raise InputError(f"{name} cannot run on the training device. Give the folder that it was exported from.")
        return Teacher(model, data, match(data.classes, data.classes, model, console.warn))


def whole_teacher(run: Path, data: Data) -> Teacher:
    """Always read from the folder, so that a resumed run has exactly the teacher of an unbroken one."""
    if not (run / WHOLE).is_dir():
        raise InputError(f"{run / WHOLE} is missing, and teaches the fine-tuning. Restore it, or give --distill 0.")
    return Teacher(create_model(run / WHOLE), data, range(len(data.classes)))
