from mixtune.training.sizing.memory import Layout, State
from mixtune.training.sizing.tracing import Peaks


def state(layout: Layout, accumulates: bool) -> State:
    shape, stage, trained = layout.shape, layout.backend.stage, layout.shape.trainable
    weights = (layout.width * trained + layout.frozen) / (layout.processes if stage == 3 else 1)
    gradients = layout.width * trained / (layout.processes if stage > 1 else 1)
    # Its shard of the fp32 weights, their gradients and the two moments.
    optimizer = 16 * trained / layout.processes
    offloaded = optimizer if layout.backend.offload and layout.on_gpu else 0
    gathered = layout.gathered(shape.outside_layers) + 3 * layout.gathered(shape.layer) if stage == 3 else 0
    buckets = 2 * layout.width * shape.layer.total + layout.width * shape.head.trainable
    buffers = Peaks(*[gathered + buckets] * 4)
    lent = weights * layout.processes if stage == 3 else 0
    return State(weights, gradients, optimizer - offloaded, buffers, False, offloaded, lent)
