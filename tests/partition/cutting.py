"""Cuts steps as if they did not fit in memory: at random, or for a room of a given size."""

import contextlib
import math
import random
from unittest import mock

from graphsync.auto import fitting, large_variables, store, watching
from graphsync.auto.holding import Holding
from graphsync.auto.watching import Watch
from graphsync.partition.lowering import segments as lowering
from graphsync.partition.memory import search, segments


@contextlib.contextmanager
def even_small_tensors():
    """Everything that is meant for large tensors then applies to a test's."""
    small = [
        (segments, "_SMALL_BYTES", 0),
        (lowering, "_LEAST_WINDOW_BYTES", 0),
        (fitting, "BYTES_TO_CUT_AN_OP", 0),
        (large_variables, "LEAST_BYTES", 8),
        (store, "CHUNK_BYTES", 64),
    ]
    with contextlib.ExitStack() as patches:
        for each in small:
            patches.enter_context(mock.patch.object(*each))
        yield


class SplittingAll(Holding):
    """For a `Job`'s `holding`."""

    def to_split(self, new, room):
        return new


class _RandomFitter(fitting.Fitter):
    """Any form, any number of parts and segments, and anything from no dropping to the most."""

    def __init__(self, request, options, workers, choices, compares):
        super().__init__(request, options, workers)
        self._choices, self._compares = choices, compares

    def with_options(self, options, workers):
        return _RandomFitter(self._request, options, workers, self._choices, self._compares)

    def _known_choices(self, inputs, device, room):
        """The first look of a run picks the parts, and the second finds what has been loaded."""
        for cut, fit, given in super()._known_choices(inputs, device, room):
            amounts = cut.graphs.sized(fit.graph, given, device).amounts
            count = self._choices.randint(1, search.most_parts(amounts, fit.workers))
            yield fitting.Choice(cut, fit._replace(parts=count), given)

    def _search(self, inputs, device, room):
        choices, reasons = self._choices, []
        forms = choices.choice([self._usual, self._with_loops])
        forms = forms[1:] if choices.random() < 0.2 else forms
        for graphs, sized, each in self._searches(forms, inputs, device, reasons):
            if not each.counts:
                continue
            count = choices.choice(each.counts)
            free = each.attempt(count, math.inf, room)
            peak = free.usage.device if free else self.whole_bytes(inputs, device)
            most = choices.choice([math.inf, peak, peak / 3, peak / 10])
            for share in [0.3, 0.5, 0.65, 0.8, 0.9, math.inf][choices.randrange(4) :]:
                fit = each.attempt(count, most, segments.Room(share * (peak + 1)))
                if fit is not None:
                    return graphs, sized, fit
            if free is not None:
                return graphs, sized, free
        raise fitting.DoesNotFit(None, [*reasons, "no cut is possible"][0])

    def with_other_parts(self, choice, device, room):
        """The comparison would hide a fault, and so is mostly left out."""
        return super().with_other_parts(choice, device, room) if self._compares else None


def at_random(seed, compares):
    def make(state, ends, kind, limit, size):
        watch = Watch(state, ends, kind, limit, size)
        choices = random.Random(seed + 1000 * len(state.by_ids))
        watch.fitter = _RandomFitter(kind.request, kind.options, size, choices, compares)
        watch.step = watch.fitter.whole.step
        return watch

    return make


_kept_patches = contextlib.ExitStack()


def everywhere(splits_variables):
    """For the rest of a process that runs under --auto."""
    _kept_patches.enter_context(even_small_tensors())
    choices = random.Random(0)
    watching.Fitter = lambda *given: _RandomFitter(*given, choices, compares=True)
    Watch._estimated_verdict = lambda *_: watching.Verdict.TOO_LARGE
    if splits_variables:
        large_variables.to_split = lambda held, *_: held


def features(job):
    """What there is to count about its cuts."""
    found = [each for kind in job.kinds for each in kind.record.fitted]
    kinds = {
        "  in parts": any(each.parts > 1 for each in found),
        "  in parts on several workers": any(each.parts > 1 < each.workers for each in found),
        "  in several passes": any(each.parts > 1 < each.passes for each in found),
        "  with work done again": any(each.repeated_share > 0.05 for each in found),
    }
    return [name for name, holds in kinds.items() if holds]
