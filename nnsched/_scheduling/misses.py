"""The errors for a deadline that has been missed, or would be."""

from collections.abc import Mapping

from nnsched._errors import DeadlineMissedError, Error, Phase
from nnsched._scheduling import admission
from nnsched._scheduling.job import HELD
from nnsched._scheduling.state import ScheduledExecution

Behind = Mapping[str, float]  # the seconds for which each model held it up, or would have
_CULPRITS_NAMED = 3


def past_due(execution: ScheduledExecution, behind: Behind) -> Error:
    return _refusal(execution, "its deadline had passed already", behind, transient=execution.allowance() > 0)


def too_slow(execution: ScheduledExecution, needed: float, left: float, behind: Behind) -> Error:
    alone = admission.time_alone(execution)
    if alone > execution.allowance():
        why = f"it takes at least {alone * 1000:.1f} ms, and was allowed {execution.allowance() * 1000:.1f}"
        return _refusal(execution, why, behind, transient=False)
    loading = ", as the model has to be loaded" if execution.route.plan.load_takes else ""
    why = f"it would take about {needed * 1000:.1f} ms more{loading}, and had {left * 1000:.1f} left"
    return _refusal(execution, why, behind, transient=True)


def expiry(execution: ScheduledExecution, behind: Behind) -> Error:
    request = execution.request
    is_running = any(job.state is not HELD for job in execution.jobs)
    phase: Phase = "running" if is_running else "queued"
    if execution.released is None:
        phase = "fenced"
    # A wait for fences used up time unless the deadline was counted from them.
    late_start = execution.released != execution.submitted and execution.deadline == request.deadline
    usually_fits = 0 < admission.time_alone(execution) <= execution.allowance()
    hopeless = phase == "running" and execution.alone and not late_start and not usually_fits
    waited_for = {claim.widths[0].device for ready in execution.queued.values() for claim in ready.flow.claims}
    devices = ", ".join(sorted({job.variant.device for job in execution.jobs} or waited_for))
    allowed = execution.deadline - execution.submitted
    message = f"a request to {execution.name} missed its deadline of {allowed * 1000:.1f} ms while {phase}"
    if devices:
        message += f" on {devices}"
    if phase == "queued" and execution.route.plan.loaded_at > execution.submitted:
        message += ", as the model had to be loaded"
    return _explained(execution, message, behind, phase=phase, transient=not hopeless)


def runaway(execution: ScheduledExecution, behind: Behind) -> Error:
    request = execution.request
    message = f"a loop in {execution.name} ran past its loop_timeout of {request.loop_timeout * 1000:.1f} ms"
    return _explained(execution, message, behind, phase="running", transient=not execution.alone)


def _refusal(execution: ScheduledExecution, why: str, behind: Behind, *, transient: bool) -> Error:
    message = f"a request to {execution.name} was refused: {why}"
    return _explained(execution, message, behind, phase="refused", transient=transient)


def _explained(execution: ScheduledExecution, message: str, behind: Behind, *, phase: Phase, transient: bool) -> Error:
    request = execution.request
    ranked = dict(sorted(((model, each) for model, each in behind.items() if each > 0), key=lambda item: -item[1]))
    culprits = []
    for model, seconds in list(ranked.items())[:_CULPRITS_NAMED]:
        who = f"other requests to {model}" if model == execution.name else model
        culprits.append(f"{who} ({seconds * 1000:.1f} ms)")
    if culprits:
        message += f"; it was behind {', '.join(culprits)}"
    if request.held_up > max(0.001, execution.allowance() / 10):
        message += f"; it had waited {request.held_up * 1000:.1f} ms for the event loop, or for room in the queue"
    # A moment may be shared by a chain of requests, so the time that this one had says nothing of the next try's.
    transient |= request.is_deadline_fixed and execution.deadline == request.deadline
    return DeadlineMissedError(message, phase=phase, transient=transient, behind=ranked)
