from mixtune.training.sizing.memory import Layout, State
from mixtune.training.sizing.tracing import Peaks


def state(layout: Layout, accumulates: bool) -> State:
    shape, trained = layout.shape, layout.shape.trainable
    shards = layout.backend.shard_size or layout.processes
    share = 0.0 if layout.backend.offload and layout.on_gpu else 1 / shards
    layer, head = layout.gathered(shape.layer), layout.gathered(shape.head) if not shape.tied else 0
    # An untied embedding and head are gathered only while they run. The rest stays unsharded throughout.
    root = layout.gathered(shape.outside_layers)
    if not shape.tied:
        root -= head + layout.gathered(shape.embedding)
    # A layer runs while the next is gathered, and while the gradients before its own are reduced in fp32.
    running = root + 2 * layer + layout.widened + layout.width * shape.layer.trainable
    reducing = 4 * max(shape.layer.trainable, 0 if shape.tied else shape.head.trainable)
    buffers = Peaks(
        forward=root + max(2 * head, layer),  # The last all-gather's output is still held.
        head=root + head + layer,
        layers=running + reducing,
        end=max(running + 4 * shape.layer.trainable, 4 * shape.embedding.trainable * (1 + share)),
    )
    kept = (4 * trained + layout.frozen, 4 * trained, layout.moments)
    offloaded = 0 if share else sum(kept) / shards
    lent = layout.width * trained + layout.frozen
    return State(kept[0] * share, kept[1] * share, kept[2] * share, buffers, offloaded=offloaded, lent=lent)
