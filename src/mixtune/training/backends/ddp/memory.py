from mixtune.training.backends.single import memory as single
from mixtune.training.sizing.memory import Layout, State
from mixtune.training.sizing.tracing import Peaks


def state(layout: Layout, accumulates: bool) -> State:
    alone = single.state(layout, accumulates)
    if layout.processes == 1:
        return alone
    # DDP's buckets stay, and gradients move into them only in a step's last micro-batch.
    buckets = alone.gradients if accumulates else 0
    return alone._replace(buffers=Peaks(*[layout.widened + buckets] * 4), frees_gradients=False)
