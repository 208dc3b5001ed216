"""The sites of one level, and what is cached with them.

Nothing here points back at a finer level's `Sites`, so there are no cycles, and the maps are freed
as soon as their tensors are.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from gridkit.native import streams
from gridkit.native.library import cacheable
from gridkit.sparse._link import Link, may_cache
from gridkit.sparse._ops.levels import Rule, sparse_parents, sparse_reach
from gridkit.sparse._ops.sites import sparse_sorted
from gridkit.sparse._parents import Parents, gives_parents, maps_from
from gridkit.sparse._tracing import are_known_equal

Integers = tuple[int, ...]

# A level keeps those that are made from it. A block that is fed its own output would so keep them
# all. The chain therefore ends once the same step has been taken this many times along it.
_MOST_REPEATS = 3
_WINDOW = int(Rule.WINDOW)
_SORTING = (-1, (), ())  # As a key among the levels that others reach: no Rule has this number.
# torch.export takes its real inputs apart under a mode that makes every result fake.
_unobserved = torch._C._DisableTorchDispatch


def _counts_changes(coords: object) -> bool:
    """Traced tensors do not, and torch's pytree functions put anything in a tensor's place."""
    return not torch.compiler.is_compiling() and type(coords) is Tensor


def _refuse_make_fx() -> None:
    """For real tensors, whose numbers of sites and clouds a trace would record as constants."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        raise RuntimeError(
            "gridkit.sparse: make_fx on real tensors is not supported, as it would fix the sizes "
            "of this cloud in the graph.\nUse torch.export or torch.compile."
        )


class Batch:
    """The number of clouds. All levels share it, so that it survives the pruning of a whole one."""

    def __init__(self, coords: Tensor, given: int | None) -> None:
        self.coords, self.given = coords, given
        self._counted: Tensor | None = None

    @property
    def size(self) -> int:
        if self.given is not None:
            return self.given
        counted = self._counted
        if counted is None:
            if _counts_changes(self.coords):
                _refuse_make_fx()
            counted = torch.ops.gridkit.sparse_batch(self.coords)
            self._counted = counted if may_cache(counted, self.coords) else None
        return counted.shape[0]


class Sites:
    def __init__(
        self, coords: Tensor, stride: Integers, shape: Integers | None, batch: Batch
    ) -> None:
        self._version: int | None = None  # torch's count of the changes to the coordinates.
        self._as_handed_out: Tensor | None = None  # A copy, while a program may be changing them.
        self._alias: weakref.ref[Tensor] | None = None
        if _counts_changes(coords):
            _refuse_make_fx()
            if coords.is_inference():  # Those have no count.
                coords = cacheable(torch.clone)(coords)
            self._version = coords._version
        streams.publish(coords)
        self._coords, self.stride, self.shape, self.batch = coords, stride, shape, batch
        self.windows: tuple[Integers, Integers] | None = None  # If it has all that hold an input.
        self._is_in_a_map = False
        self._lineage: tuple[object, ...] = ()  # The steps that made it from a level that keeps it.
        self._reached: dict[tuple[int, Integers, Integers], Sites] = {}
        self._parents: dict[tuple[int, Integers, Integers], Parents] = {}  # Of some of those.
        self._links: dict[tuple[Integers, Integers], list[Link]] = {}

    @property
    def coords(self) -> Tensor:
        return streams.acquire(self._coords)

    def _keep_a_copy(self) -> None:
        coords = self.coords
        if _counts_changes(coords):
            with _unobserved():
                copy = cacheable(torch.clone)(coords)
        else:
            copy = coords.clone()
        if may_cache(copy, coords):
            streams.publish(copy)
            self._as_handed_out = copy

    def hand_out(self) -> Tensor:
        """The coordinates, for a program. It may change them where torch counts nothing."""
        if not isinstance(self._coords, Tensor):
            return self._coords
        if self._as_handed_out is None:
            self._keep_a_copy()
        coords = self.coords
        if not _counts_changes(coords):
            return coords
        # Another tensor, so that its memory tells whether the program still has it.
        alias = None if self._alias is None else self._alias()
        if alias is None:
            with _unobserved():
                alias = coords.detach()
            self._alias = weakref.ref(alias)
        return alias

    def _was_changed_unseen(self) -> bool:
        """As through NumPy or `.data`. Only what a program still holds is compared again."""
        before = self._as_handed_out
        if before is None or streams.capturing(before.device):
            return False
        with _unobserved():
            if not torch.equal(self.coords, streams.acquire(before)):
                return True
        # The two users are the coordinates themselves, and the storage's Python object.
        storage = self._coords.untyped_storage()  # Held, or an older torch would drop that object.
        if torch._C._storage_Use_Count(storage._cdata) <= 2:
            self._as_handed_out = None
        return False

    def _refuse_changes(self, before: Tensor) -> None:
        """A graph cannot decide as it runs to build its maps again."""
        is_counted = self.batch.coords is self._coords and self.batch._counted is not None
        if self._links or self._reached or self._is_in_a_map or is_counted:
            # The operator raises. The assertion keeps compilers from dropping it.
            is_unchanged = torch.ops.gridkit.sparse_unchanged(self.coords, before)
            torch._assert_async(is_unchanged, "the coordinates were changed")
        else:
            self._keep_a_copy()

    def follow_changes(self) -> None:
        """If the coordinates were changed in place, checks them and drops what was cached."""
        is_counted = not torch.compiler.is_compiling() and self._version is not None
        if is_counted and self._as_handed_out is None and self._version == self._coords._version:
            return  # Every layer comes this far, and few further.
        if not _counts_changes(self._coords):
            if self._as_handed_out is not None:
                self._refuse_changes(self._as_handed_out)
            return
        is_same = self._version in (None, self._coords._version)
        if not is_same or (self._as_handed_out is not None and self._was_changed_unseen()):
            is_first = self.batch.coords is self._coords
            clouds = self.batch.given if is_first else self.batch.size
            torch.ops.gridkit.sparse_checked(self.coords, self.shape, clouds, True)
            # Another object for the same memory, as other levels know their links to it by that.
            self._coords = self._coords.detach()
            self._reached, self._parents, self._links = {}, {}, {}
            if is_first:
                self.batch = Batch(self._coords, clouds)
            self._keep_a_copy()
        self._version = self._coords._version

    def __getstate__(self) -> dict[str, Any]:
        """Without the maps, which hold weak references."""
        return {
            "coords": self.coords,
            "stride": self.stride,
            "shape": self.shape,
            "batch": self.batch,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Sites.__init__(self, state["coords"], state["stride"], state["shape"], state["batch"])

    def with_coords(self, coords: Tensor) -> "Sites":
        sites = Sites(coords, self.stride, self.shape, self.batch)
        sites.windows = self.windows
        return sites

    def in_row_order(self) -> "Sites":
        """The same sites, sorted. They are cached with these, and so are their own maps."""
        if _SORTING in self._reached:
            return self._reached[_SORTING]
        ordered = self.with_coords(sparse_sorted(self._coords))
        ordered._lineage = self._lineage
        if may_cache(ordered._coords, self._coords):
            self._reached[_SORTING] = ordered
        return ordered

    def unbatch(self, count: int) -> tuple[list["Sites"], list[Tensor]]:
        """The sites of each of the first `count` clouds, as a batch of one, and their rows here."""
        self.follow_changes()
        items = self.coords[:, 0].long().clamp(max=count)
        sizes = items.new_zeros(count + 1).scatter_add(0, items, torch.ones_like(items))
        rows = list(items.argsort(stable=True).split(sizes.tolist()))[:count]
        clouds = []
        for own in rows:
            coords = torch.nn.functional.pad(self.coords[own, 1:], (1, 0))
            clouds.append(Sites(coords, self.stride, self.shape, Batch(coords, 1)))
        return clouds, rows

    def reach(
        self, rule: int, offsets: Integers, step: Integers, stride: Integers, shape: Integers | None
    ) -> "Sites":
        """The level that a layer with stride `step` leads to, whose own stride is `stride`."""
        key = (rule, offsets, step)
        known = self._reached.get(key)
        if known is not None and are_known_equal(known.shape, shape):
            return known
        parents, arguments = None, (self._coords, offsets, step, shape, rule)
        if gives_parents(rule, offsets, step):
            coords, parents = sparse_parents(*arguments)
        else:
            coords = sparse_reach(*arguments)
        reached = Sites(coords, stride, shape, self.batch)
        # In spconv's drop-in every stride is 1, and the shape tells the levels apart.
        made_by = (key, stride, shape if max(step) > 1 else None)
        reached._lineage = self._lineage
        # A layer of stride 1 that expands only adds sites.
        reached.windows = (
            self.windows if max(step) == 1 else (offsets, step) if rule == _WINDOW else None
        )
        # A trace may not know the shapes, and keeps nothing alive.
        has_room = torch.compiler.is_compiling() or self._lineage.count(made_by) < _MOST_REPEATS
        if has_room and may_cache(coords, self._coords):
            reached._lineage += (made_by,)
            self._reached[key] = reached
            if parents is not None:
                self._parents[key] = Parents(reached._coords, parents)
        return reached

    def link(self, fine: "Sites", offsets: Integers, step: Integers, mirror: Integers) -> Link:
        """From these sites, as the coarse side. `mirror` is for a layer of stride 1."""
        for known in self._links.get((offsets, step), ()):
            if known.fine is fine._coords:
                return known
        mirror = mirror if fine is self else ()
        fine._is_in_a_map = True
        source = maps_from(fine._parents, self._coords, offsets, step)
        link = Link(fine._coords, self._coords, (offsets, step), mirror, source)
        if type(fine._coords) is type(self._coords):  # Real sites must not keep fake ones.
            self._links.setdefault((offsets, step), []).append(link)
        if fine is not self and not torch.compiler.is_compiling():
            link.watch = weakref.ref(fine, functools.partial(_forget, weakref.ref(self)))
        return link


def _forget(coarse: "weakref.ref[Sites]", watch: object) -> None:
    """A target that outlives its inputs must not collect their maps."""
    if (sites := coarse()) is not None:
        sites._links = {
            key: [link for link in links if link.watch is not watch]
            for key, links in sites._links.items()
        }
