"""How many of the first n draws go to each source, for any n, with no state."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np


class Quota:
    """Splits draws down a Huffman tree of the weights, rounding to the nearest at each fork.

    No count ever falls as n grows. Each fork adds at most half a draw of error, which the forks below
    scale down, and a Huffman tree's weights grow at least like the Fibonacci numbers towards the root. So
    a source is always within (1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2 < 1.68 draws of n times its share.
    The arithmetic is on whole numbers of any size, so that no weight is too small and no n too large.
    """

    def __init__(self, names: Sequence[str], weights: Sequence[float]) -> None:
        fractions = [Fraction(weight) for weight in weights]
        scale = math.lcm(*(fraction.denominator for fraction in fractions))
        # Names break ties, so that the order in which sources are listed changes nothing.
        heap = [
            (int(fraction * scale), name, source)
            for source, (name, fraction) in enumerate(zip(names, fractions, strict=True))
            if fraction
        ]
        heapq.heapify(heap)
        # A subtree's draws wait in the slot of one of its sources, so counting needs no other storage.
        self._forks: list[tuple[int, int, int, int]] = []
        while len(heap) > 1:
            (light, _, leaves), (heavy, name, stays) = heapq.heappop(heap), heapq.heappop(heap)
            self._forks.append((stays, leaves, light, light + heavy))
            heapq.heappush(heap, (light + heavy, name, stays))
        self._forks.reverse()
        self._root = heap[0][2]
        self._sources = len(names)

    def counts(self, draws: np.ndarray) -> np.ndarray:
        """A line of each source's count for each number in `draws`."""
        counts = np.zeros((self._sources, len(draws)), object)  # Python's integers, which do not overflow.
        counts[self._root] = draws.astype(object)
        for stays, leaves, light, total in self._forks:
            counts[leaves] = (counts[stays] * (2 * light) + total) // (2 * total)
            counts[stays] -= counts[leaves]
        return counts.T.astype(np.int64)
