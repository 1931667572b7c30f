"""The ways in which one op can be run. They follow from its rule's factors."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

from graphsync.partition import layouts, sizes
from graphsync.partition.inference.facts import NodeFacts
from graphsync.partition.layouts import PRIVATE, REPLICATED, SUM, Layout, Partial, Share, Split
from graphsync.partition.rules.table import Label, Merged, Part, Private, Sizes, entries
from graphsync.partition.sizes import Size


class Cut(NamedTuple):
    """A label's length is `outer * factor * inner`, and each worker has a run of the factor."""

    label: Label
    outer: Size | None
    factor: Size
    inner: Size | None


class Candidate(NamedTuple):
    """One way to run an op: the layouts that it needs, and those that it gives."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    cut: Cut | None = None
    # Vectors of sizes, each with the entries that a worker scales to its own part: for inputs
    # before the op, and for outputs back again after it.
    sized_inputs: Sequence[tuple[int, tuple[int, ...]]] = ()
    sized_outputs: Sequence[tuple[int, tuple[int, ...]]] = ()

    @property
    def is_split(self) -> bool:
        return any(isinstance(layout, Split) for layout in [*self.inputs, *self.outputs])

    @property
    def has_share(self) -> bool:
        return any(isinstance(layout, Share) for layout in [*self.inputs, *self.outputs])


def whole(facts: NodeFacts, layout: Layout = REPLICATED) -> Candidate:
    return Candidate([layout] * len(facts.inputs), [layout] * len(facts.outputs))


def of_sums(facts: NodeFacts) -> Candidate:
    """The candidate in which each worker applies a linear op to its own terms of a sum."""
    assert facts.factors is not None
    count = facts.factors.linear
    return Candidate([SUM] * count + [REPLICATED] * (len(facts.inputs) - count), [SUM])


def _parts(entry: Any, length: Size) -> Sequence[Part]:
    if isinstance(entry, Merged):
        return entry.parts
    return () if entry is None else [Part(entry, length)]


def _times(a: Size | None, b: Size | None) -> Size | None:
    return None if a is None or b is None else sizes.times(a, b)


def _divide(a: Size | None, b: Size | None) -> Size | None:
    return None if a is None or b is None else sizes.divide(a, b)


def cuts_of(axes: Any, dims: Sequence[Size] | None, layout: Layout) -> Iterator[Cut]:
    """The cuts that give this layout to a tensor with these labelled axes."""
    if not isinstance(layout, Split) or not isinstance(axes, Sequence) or dims is None:
        return
    if isinstance(axes, Sizes) or len(axes) != len(dims):
        return
    entry, length = entries(axes)[layout.axis], dims[layout.axis]
    outer, inner = layouts.sides(layout, length)
    if not isinstance(entry, Merged):
        if entry is not None:
            yield Cut(entry, outer, layout.factor, inner)
        return
    for part in entry.parts:
        before, after = _divide(outer, part.outer), _divide(inner, part.inner)
        rest = sizes.divide(part.size, layout.factor)
        if before is not None and _divide(rest, before) is not None:
            yield Cut(part.label, before, layout.factor, _divide(rest, before))
        elif after is not None and _divide(rest, after) is not None:
            yield Cut(part.label, _divide(rest, after), layout.factor, after)


def cut_along(facts: NodeFacts, cut: Cut, present: Sequence[Layout]) -> Candidate | None:
    """The candidate for that cut, if any. Inputs keep their `present` layouts if they can."""
    factors = facts.factors
    assert factors is not None
    if cut.label in list(factors.whole):
        return None
    if cut.label in factors.contiguous:
        if cut.outer != 1 or cut.inner is None or not sizes.is_given(cut.inner):
            return None
    inputs: list[Layout | None] = [REPLICATED] * len(facts.inputs)
    sized = []
    for place, (axes, fact) in enumerate(zip(factors.inputs, facts.inputs)):
        if isinstance(axes, Sizes):
            found = _sized_entries(axes, fact.value or (), cut)
            if found is None:
                return None
            if found:
                sized.append((place, found))
        elif axes is Private and present[place] != PRIVATE:
            return None
        else:
            layout = inputs[place] = _layout(axes, fact.dims, cut, REPLICATED)
            if isinstance(layout, Split) and _contradicts(layout, fact.dims or ()):
                return None
            own = present[place]
            if isinstance(layout, Split) and isinstance(own, Split) and layouts.common(layout, own):
                inputs[place] = own  # The op makes sure that the lengths are equal.
    partial = Partial(factors.reduction)
    outputs = [
        _layout(a, fact.dims, cut, partial) for a, fact in zip(factors.outputs, facts.outputs)
    ]
    if None in inputs or None in outputs:
        return None
    return Candidate(inputs, outputs, cut, sized)  # type: ignore[arg-type]


def _contradicts(layout: Split, dims: Sequence[Size]) -> bool:
    """Whether the axis is proven to have another length. Such an op fails if it is ever run."""
    if layout.outer is None or layout.inner is None:
        return False
    length, own = sizes.product([layout.outer, layout.factor, layout.inner]), dims[layout.axis]
    return length != own and sizes.symbols_of(length) == sizes.symbols_of(own)


def _layout(axes: Any, dims: Sequence[Size] | None, cut: Cut, otherwise: Layout) -> Layout | None:
    """The layout of one tensor under the cut.

    None if there is none that a worker could work out.
    """
    if axes is None or axes is Private:
        return REPLICATED if axes is None else PRIVATE
    for axis, entry in enumerate(entries(axes)):
        for part in _parts(entry, 1):
            if part.label == cut.label:
                if dims is None or len(dims) != len(axes):
                    return None
                outer, inner = _times(part.outer, cut.outer), _times(cut.inner, part.inner)
                outer, inner = layouts.sides(Split(axis, outer, cut.factor, inner), dims[axis])
                return layouts.split_of(axis, outer, cut.factor, inner)
    return otherwise


def _sized_entries(axes: Sizes, value: Sequence[Size], cut: Cut) -> tuple[int, ...] | None:
    """The places in a vector of sizes that have to be scaled.

    It is None if one is not proven to be a multiple of the factor.
    """
    found = []
    for place, (entry, size) in enumerate(zip(entries(axes.axes), value)):
        if any(part.label == cut.label for part in _parts(entry, size)) and size not in (-1, 0):
            if not sizes.is_multiple(size, cut.factor):
                return None
            found.append(place)
    return tuple(found)


def from_inputs(facts: NodeFacts, present: Sequence[Layout]) -> list[Candidate]:
    """The candidates that leave a split input as it is."""
    assert facts.factors is not None
    cuts = [
        cut
        for axes, fact, layout in zip(facts.factors.inputs, facts.inputs, present)
        for cut in cuts_of(axes, fact.dims, layout)
    ]
    found = [cut_along(facts, cut, present) for cut in dict.fromkeys(cuts)]
    return [candidate for candidate in found if candidate is not None]


def giving(facts: NodeFacts, layout: Split, present: Sequence[Layout]) -> Candidate | None:
    """A candidate whose first output is in that layout, if the output is proven to fit it."""
    assert facts.factors is not None
    dims = facts.outputs[0].dims
    own = layouts.cut_like(dims, layout)
    if own is None or not (layouts.is_case_of(own, layout) or layouts.is_case_of(layout, own)):
        return None
    for cut in cuts_of(facts.factors.outputs[0], dims, own):
        candidate = cut_along(facts, cut, present)
        if candidate is not None:
            return candidate
    return None


def every(facts: NodeFacts, present: Sequence[Layout], factor: Size) -> list[Candidate]:
    """A candidate for each label that has the factor in it, and each side that it can be on."""
    assert facts.factors is not None
    cuts = []
    labelled = [
        *zip(facts.factors.inputs, facts.inputs),
        *zip(facts.factors.outputs, facts.outputs),
    ]
    for axes, fact in labelled:
        if isinstance(axes, Sequence) and not isinstance(axes, Sizes):
            for entry, length in zip(entries(axes), fact.dims or ()):
                for part in _parts(entry, length):
                    rest = sizes.divide(part.size, factor)
                    if rest:
                        cuts += [Cut(part.label, 1, factor, rest), Cut(part.label, rest, factor, 1)]
    found = [cut_along(facts, cut, present) for cut in dict.fromkeys(cuts)]
    return [candidate for candidate in found if candidate is not None]
