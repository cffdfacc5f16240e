"""A file's GPU work in the order in which it was launched, and the host's calls that matter."""

from dataclasses import dataclass

import numpy as np

from truelap.trace import cells
from truelap.trace.exported.columns import Column, Rows, index_in, middles
from truelap.trace.exported.event_tables import Events
from truelap.trace.exported.passes_in_file import Autograd
from truelap.trace.exported.vocabulary import Kind, WorkLabel


@dataclass(frozen=True)
class Launches:
    work: Rows
    # The middle of each one's launch. Without a record of that, it is when the work ran, or minus
    # infinity if it was launched before the trace began.
    moments: Column
    shares: Column  # of the GPU's busy time
    is_collective: Column
    calls: Rows  # those that launch or wait, in the order of their middles
    call_moments: Column

    def between(self, start: float, end: float) -> slice:
        return slice(*np.searchsorted(self.moments, (start, end)))

    def calls_between(self, start: float, end: float) -> Rows:
        return self.calls[slice(*np.searchsorted(self.call_moments, (start, end)))]


def launches_of(events: Events, autograd: Autograd, threads: list[int]) -> Launches:
    """`threads` are those that have operators."""
    work, calls = events.tables[Kind.WORK], events.tables[Kind.CALL]
    moments, own_call = work["start"].copy(), index_in(calls["number"], work["number"])
    is_matched = own_call >= 0
    moments[is_matched] = middles(calls[own_call[is_matched]])
    if is_matched.any():  # ids rise, so work with a lower one was launched before the trace
        moments[work["number"] < work["number"][is_matched].min()] = -np.inf
    calls = _that_matter(events, own_call[is_matched], autograd, threads)
    order = np.argsort(moments, kind="stable")
    work, moments = work[order], moments[order]
    is_collective = events.by_label(WorkLabel, lambda w: w.activity.is_collective)[work["label"]]
    gpus = events.by_label(WorkLabel, lambda w: hash(w.activity.device), int)[work["label"]]
    # Work from before the trace is left out, so it takes no share from the rest.
    ends = np.where(moments < 0, work["start"], work["end"])
    shares = cells.busy_shares(work["start"], ends, gpus, is_collective)
    return Launches(work, moments, shares, is_collective, calls, middles(calls))


def _that_matter(events: Events, launching: Column, autograd: Autograd, threads: list[int]) -> Rows:
    calls = events.tables[Kind.CALL]
    matters = events.by_label(str, lambda name: "Synchronize" in name)[calls["label"]]
    matters &= np.isin(calls["thread"], [*threads, *np.unique(calls["thread"][launching])])
    matters[launching] = True
    calls = calls[matters]
    calls = calls[np.argsort(middles(calls), kind="stable")]
    # Some files have other ids for a thread's calls than for its operators. Such calls are billed
    # to the thread that runs the step just then.
    is_foreign = ~np.isin(calls["thread"], threads)
    in_backward = autograd.backward.holds(middles(calls[is_foreign]))
    calls["thread"][is_foreign] = np.where(in_backward, autograd.thread, autograd.main)
    return calls
