"""CUDA graphs of a plan's launches, for replaying and for timing them."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from tensorcore.runtime import lifetime, streams
from tensorcore.runtime.device import check_status
from tensorcore.runtime.gpu import PreparedLaunch

_TIMING_SAMPLE_COUNT = 5


class Graph:
    """Launches captured once. A node's parameters are updated when one of its addresses or scalars changes."""

    def __init__(self, launches: Sequence[PreparedLaunch], addresses: list[int]) -> None:
        self._addresses = addresses
        self._nodes = []
        with streams.relax_capture_mode():
            graph, nodes = _capture_launches(launches, addresses)
            for launch, node in zip(launches, nodes, strict=True):
                node_params = check_status(driver.cuGraphKernelNodeGetParams(node))
                node_params.kernelParams = launch.pointers
                address_indices = launch.launch.parameters.address_indices
                self._nodes.append((launch, address_indices, node, node_params))
            self._executable = check_status(driver.cuGraphInstantiate(graph, 0))
        destructor = functools.partial(_destroy_graph, graph, self._executable)
        lifetime.release_after_collection(self, lifetime.PendingRelease(destructor=destructor))

    def launch(self, stream: int, addresses: list[int]) -> None:
        if addresses != self._addresses:
            changed_indices = {index for index, address in enumerate(addresses) if address != self._addresses[index]}
            for launch, address_indices, node, node_params in self._nodes:
                if address_indices & changed_indices:
                    launch.bind(addresses)
                    check_status(driver.cuGraphExecKernelNodeSetParams(self._executable, node, node_params))
            self._addresses = addresses
        check_status(driver.cuGraphLaunch(self._executable, stream))


def measure_seconds(
    launches: Sequence[PreparedLaunch], stream: int, addresses: list[int], repeat_count: int = 10
) -> float:
    """Return the median GPU time of `launches`, from a graph that repeats them `repeat_count` times."""
    graph = Graph([*launches] * repeat_count, addresses)
    events = [check_status(driver.cuEventCreate(0)) for _ in range(_TIMING_SAMPLE_COUNT + 1)]
    for event in events:
        graph.launch(stream, addresses)
        check_status(driver.cuEventRecord(event, stream))
    check_status(driver.cuStreamSynchronize(stream))
    milliseconds = [check_status(driver.cuEventElapsedTime(start, stop)) for start, stop in itertools.pairwise(events)]
    for event in events:
        driver.cuEventDestroy(event)
    return float(statistics.median(milliseconds)) / 1e3 / repeat_count


def _capture_launches(launches: Sequence[PreparedLaunch], addresses: list[int]) -> tuple[Any, list[Any]]:
    """Return a graph of `launches`, and the node of each."""
    nodes = []
    stream = streams.create_stream()
    # In a stricter mode, another library's finalizer could invalidate this capture by freeing memory.
    check_status(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        for launch in launches:
            launch.run(stream, addresses)
            dependencies = check_status(driver.cuStreamGetCaptureInfo(stream))[3]
            nodes.append(driver.CUgraphNode(int(dependencies[0])))
    finally:
        end_result = driver.cuStreamEndCapture(stream)
        driver.cuStreamDestroy(stream)
    return check_status(end_result), nodes


def _destroy_graph(graph: Any, executable: Any) -> None:
    driver.cuGraphExecDestroy(executable)  # If it is still running, the driver frees it on completion.
    driver.cuGraphDestroy(graph)
