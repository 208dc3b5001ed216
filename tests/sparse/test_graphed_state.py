"""sparse.graphed and Python's state: what changes between calls, and what a call changes."""

import collections
import dataclasses
import functools
import itertools
import random
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from gridkit import sparse
from tests.sparse.test_graphed import SIZES, assert_replays, assert_same, cloud

pytestmark = pytest.mark.gpu
GAIN = 1.0
settings = types.ModuleType("settings")
settings.gain = 1.0


@dataclasses.dataclass(slots=True)
class Options:
    gain: float = 1.0


class Configured(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.table, self.sizes = {"head": {"gain": 1.0}}, [[1.0], [2.0]]
        self.space, self.options = types.SimpleNamespace(gain=1.0), Options()
        self.array, self.tensor, self.flags = np.ones(3, "f"), torch.ones(3), set()

    def forward(self, points):
        gain = sum(self.table["head"].values()) * self.space.gain * self.options.gain
        gain *= sum(self.sizes[0]) * self.shared * GAIN * settings.gain
        gain += ("more" in self.flags) + ("gain" in self.table["head"])
        return points * gain * torch.from_numpy(self.array).cuda() * self.tensor.cuda()


CHANGES = {
    "a nested dict": lambda m, _: m.table["head"].update(gain=3.0),
    "a key": lambda m, _: m.table["head"].update(other=m.table["head"].pop("gain")),
    "a list": lambda m, _: m.sizes[0].__setitem__(0, 3.0),
    "from list to list": lambda m, _: m.sizes[0].append(m.sizes[1].pop()),
    "a set": lambda m, _: m.flags.add("more"),
    "a namespace": lambda m, _: setattr(m.space, "gain", 3.0),
    "a slot": lambda m, _: setattr(m.options, "gain", 3.0),
    "an array": lambda m, _: m.array.fill(3),
    "a tensor": lambda m, _: m.tensor.mul_(3),
    "a tensor's memory": lambda m, _: m.tensor.numpy().fill(3),
    "a class": lambda _, patch: patch.setattr(Configured, "shared", 3.0),
    "a method": lambda _, patch: patch.setattr(Configured, "forward", lambda _, points: -points),
    "a global": lambda _, patch: patch.setitem(globals(), "GAIN", 3.0),
    "a Python module": lambda _, patch: patch.setattr(settings, "gain", 3.0),
}


def assert_follows(function, change):
    """The change matters, and costs one call without a graph."""
    fast, points = assert_replays(function), cloud(80)
    before = function(points)
    change()
    expected = function(points)
    assert not torch.equal(before.float(), expected.float())
    assert_same([fast(points), fast(points)], [expected] * 2)
    assert fast.replays == 4


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_setting_that_changes_in_place_is_followed(change, monkeypatch):
    module = Configured()
    assert_follows(module, lambda: change(module, monkeypatch))


class Predictor:
    gain = 1.0

    def __init__(self):
        self.model, self.log = nn.Linear(3, 3).cuda().requires_grad_(False), []

    def predict(self, points):
        return self.model(points) * self.gain * getattr(self, "scale", 1)

    def __call__(self, points):
        return self.predict(points)


WAYS = {
    "the object": lambda one: one,
    "a method": lambda one: one.predict,
    "a closure": lambda one: lambda points: one.predict(points),
    "a default": lambda one: lambda points, one=one: one(points),
    "a partial": lambda one: functools.partial(Predictor.predict, one),
    "a decorator": lambda one: torch.autocast("cuda", enabled=False)(one.predict),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("name", ["model", "gain", "scale"])
def test_a_plain_object_is_followed(way, name):
    one = Predictor()
    value = Predictor().model if name == "model" else 2.0
    assert_follows(way(one), lambda: setattr(one, name, value))


def test_an_attribute_with_a_computed_name_is_followed():
    space, level = types.SimpleNamespace(gain1=1.0), 1
    assert_follows(
        lambda points: points * getattr(space, f"gain{level}"), lambda: setattr(space, "gain1", 2.0)
    )


def test_a_closure_that_is_assigned_is_followed():
    gain = 1.0

    def change():
        nonlocal gain
        gain = 2.0

    assert_follows(lambda points: points * gain, change)


def test_a_global_hook_is_followed(request):
    def change():
        hook = nn.modules.module.register_module_forward_hook(lambda _, __, out: out * 2)
        request.addfinalizer(hook.remove)

    assert_follows(Predictor().model, change)


def test_a_graph_whose_weights_have_moved_is_not_launched():
    layer = Predictor().model
    assert_follows(lambda points: layer(points.to(layer.weight.dtype)), layer.half)


def test_what_the_code_does_not_name_or_what_stays_equal_needs_no_new_graph(simulated):
    one = Predictor()
    fast = sparse.graphed(one.predict)
    for count in SIZES:
        one.log.append(count)
        one.gain, one.frame = float("2.5"), count
        assert_same(fast(points := cloud(count)), one.predict(points))
    assert fast.replays == 3


def test_a_module_found_by_its_name_is_followed_but_no_other_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "some.settings", settings)
    fast = assert_replays(lambda points: points * sys.modules["some.settings"].gain)
    monkeypatch.setitem(sys.modules, "another", types.ModuleType("another"))
    fast(points := cloud(80))
    monkeypatch.setattr(settings, "gain", 2.0)
    assert_same(fast(points), points * 2)
    assert fast.replays == 4


def test_a_pruned_layer_replays_between_plain_calls():
    layer = prune.l1_unstructured(Predictor().model, "weight", 0.5)
    fast = sparse.graphed(layer)
    for count in SIZES:
        layer.weight_orig.mul_(2)
        assert_same(layer(points := cloud(count)), fast(points))
    assert fast.replays == 3


def test_a_setting_that_changes_before_every_call_is_reported():
    one = Predictor()
    fast = sparse.graphed(one)

    def call():
        one.gain += 1
        assert_same(fast(points := cloud(80)), one(points))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(5):
            call()
    with pytest.warns(UserWarning, match=r"Predictor\.gain changes between calls"):
        call()


class Stateful:
    def __init__(self):
        self.counts, self.seen, self.steps = {"n": 0}, [], torch.zeros(())
        self.pair = [torch.zeros(3).cuda(), torch.ones(3).cuda()]
        self.ids, self.last = itertools.count(), None


EACH_CALL = {
    r"Stateful.counts\['n'\]": lambda s, _: s.counts.update(n=s.counts["n"] + 1),
    "Stateful.counts": lambda s, _: setattr(s, "counts", {"n": s.counts["n"] + 1}),
    "Stateful.seen": lambda s, _: s.seen.append(1),
    "Stateful.steps": lambda s, _: s.steps.add_(1),
    "Stateful.pair": lambda s, _: (s.pair[0] - s.pair[1], s.pair.reverse()),
    "Stateful.ids": lambda s, _: next(s.ids),
    "an argument that is kept": lambda s, points: setattr(s, "last", points),
    "CPU that change, in random": lambda *_: random.random(),
    "CPU that change, in np.random": lambda *_: np.random.rand(),
}


@pytest.mark.parametrize(("words", "step"), EACH_CALL.items(), ids=EACH_CALL)
def test_state_that_each_call_changes_is_refused_by_its_name(words, step):
    state = Stateful()
    fast = sparse.graphed(lambda points: (step(state, points), points * 2)[1])
    fast(cloud(90))
    with pytest.raises(RuntimeError, match=words):
        fast(cloud(100))


def test_writes_reach_every_part_of_the_arguments():
    def run(batch):
        meta, points = batch["meta"], batch.pop("points")
        meta["count"], batch["alias"] = len(points), meta
        del meta["old"]
        batch["pair"][0].append(points * 2)
        batch["pair"][1].gain = points.sum(0)
        batch["space"].out = points + 1
        batch["queue"].appendleft(1), batch["tags"].add("seen")
        batch["array"][1], batch["tensor"][0] = 5, 6
        return meta

    fast = sparse.graphed(run)
    for count in SIZES:
        points, meta, outputs, options = cloud(count), {"old": 1}, [], Options()
        space, queue, tags = types.SimpleNamespace(), collections.deque([2]), set()
        array, tensor = np.zeros(2), torch.zeros(2)
        batch = {"points": points, "meta": meta, "pair": (outputs, options), "space": space}
        batch |= {"queue": queue, "tags": tags, "array": array, "tensor": tensor}
        assert fast(batch) is meta is batch["alias"] and "points" not in batch
        assert (meta, list(queue), tags) == ({"count": count}, [1, 2], {"seen"})
        assert (array.tolist(), tensor.tolist()) == ([0, 5], [6, 0])
        assert_same([*outputs, options.gain, space.out], [points * 2, points.sum(0), points + 1])
    assert fast.replays == 3
