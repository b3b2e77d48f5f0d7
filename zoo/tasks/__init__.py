"""What a run learns: its batches, its loss and its metric. A new task is a file here, and an entry in `TASKS`."""

from typing import Any

from zoo.errors import InputError
from zoo.tasks.base import Objective, Score, Task
from zoo.tasks.datasets import Datasets
from zoo.tasks.images import Images

__all__ = ["TASKS", "Objective", "Score", "Task", "task_for"]

TASKS: list[type[Task]] = [Images, Datasets]


def task_for(data: Any) -> type[Task]:
    """The first task that takes this data, as the user gave it or as the task has opened it."""
    for task in TASKS:
        if task.takes(data):
            return task
    raise InputError(
        "data must be a name or a path, a torch Dataset or DataLoader, a (train, val) or (train, val, test) tuple of "
        f"those, or a dict with these keys; not this {type(data).__name__}"
    )
