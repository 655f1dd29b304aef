"""What torch's CPU allocator really holds, by its profiler: a measure that shares nothing with the planner's."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def peak_allocated(function):
    """The high-water mark of the tensors made during the call, kernels' scratch included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
