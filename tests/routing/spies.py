"""Watches what a block of code sends and what it keeps in memory."""

from contextlib import contextmanager

from torch.profiler import ProfilerActivity, profile


@contextmanager
def collectives():
    """Fills a list with the name and input shapes of each collective, on any gloo group and from any language."""
    seen = []
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        yield seen
    seen += [(event.name, event.input_shapes) for event in profiler.events() if event.name.startswith("gloo:")]


def peak_bytes(function):
    """The most memory that tensors made during the call held at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
