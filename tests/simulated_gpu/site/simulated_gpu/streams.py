"""The native base classes of torch.cuda's Stream, Event and CUDAGraph.

torch's classes for any accelerator already work through the back end's guard. These add what is
particular to CUDA.
"""

import itertools

from torch import _C

from simulated_gpu import backend

CUDA = 1  # In c10::DeviceType.

_pools = itertools.count(1)
_being_captured = []  # The back end writes to this graph, even if its owner drops it half way.


def new_pool():
    return 0, next(_pools)


class StreamBase(_C.Stream):
    def __new__(cls, priority=0, *, stream_id=None, device_index=None, device_type=CUDA):
        if stream_id is None:
            stream_id, device_index = backend.new_stream(), backend.current_device()
        place = {"stream_id": stream_id, "device_index": device_index, "device_type": device_type}
        stream = super().__new__(cls, **place)
        stream.priority = priority
        return stream

    @property
    def cuda_stream(self):
        return self.stream_id


class EventBase(_C.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    @property
    def cuda_event(self):
        return self.event_id


class GraphBase:
    _has_graph_exec = False

    def __new__(cls, keep_graph=False):
        graph = super().__new__(cls)
        graph._recorded, graph._pool = backend.Graph(), None
        return graph

    def __init__(self, keep_graph=False):
        pass

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        self._pool = pool or new_pool()
        self._recorded.begin_capture()
        _being_captured.append(self._recorded)

    def capture_end(self):
        backend.end_capture()
        _being_captured.clear()

    # From 2.14, torch ends a capture in these three steps.
    capture_end_pre = capture_end

    def instantiate(self):
        self._has_graph_exec = True

    def capture_end_post(self):
        pass

    def replay(self):
        backend.queue(self._recorded.replay)
        self._recorded.replay()

    def reset(self):
        self._recorded = backend.Graph()

    def pool(self):
        return self._pool
