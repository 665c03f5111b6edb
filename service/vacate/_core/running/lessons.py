"""What the way a session ended means for a learned budget: its own, or that of a stage around it."""

from vacate_stages.limits import oom_detection

from ..._errors import MemoryLimitError
from ..admission.placement import Placement
from ..spec import Outgrown, StageSpec
from .monitor import Monitor


def draw(
    spec: StageSpec, place: Placement, monitor: Monitor, error: BaseException | None, *, did_work: bool
) -> Outgrown | None:
    """Remember what it teaches. Gives the learned budget, if it failed by that."""
    learner, peak = place.learner, monitor.gpu_peak()
    short = isinstance(error, MemoryLimitError) and not (monitor.breach and monitor.breach.device is None)
    if short and not (spec.options.gpu_memory or place.has_learned_budget):
        oom_detection.note()  # it had all that was left of the budget around it, if there is one
    if learner is None:
        return None
    notes = learner.take_notes()
    if place.has_learned_budget and (short or (error and "out of memory" in notes)):
        outgrown = Outgrown(min(place.budgets.values()), peak)
        if spec.kind == "warm" or learner.grows_in_place:  # there may be no further try to learn from
            learner.learn(place.devices, max(peak or 0, outgrown.budget), {})
        return outgrown if spec.repeatable else None
    if error or "failed" in notes:
        if place.has_learned_budget and monitor.had_children and not monitor.stopped_at:
            learner.forget(place.devices)  # a child may have died of the budget without saying so
    elif did_work and peak is not None:
        learner.learn(place.devices, peak, place.caps(spec))
    return None
