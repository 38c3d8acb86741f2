"""How many subproblems to bound in one round."""

import math
from dataclasses import dataclass

# A round should take about this long, so that time is shared out finely.
_ROUND_SECONDS = 0.2


@dataclass
class Pace:
    """`limit` is what fits in memory, and `timely` is what fits in a round."""

    limit: int
    timely: int = 8

    @property
    def size(self) -> int:
        return min(self.limit, self.timely)

    def took(self, size: int, seconds: float) -> None:
        # A small round is mostly overhead, so it cannot show that a larger one would be too slow.
        fitting = math.ceil(size * _ROUND_SECONDS / seconds)
        self.timely = max(fitting, self.timely) if seconds < _ROUND_SECONDS else fitting

    def ran_out_of_time(self, size: int) -> None:
        self.timely = math.ceil(size / 2)

    def ran_out_of_memory(self, size: int) -> None:
        self.limit = size // 2
