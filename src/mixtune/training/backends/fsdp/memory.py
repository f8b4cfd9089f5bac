from mixtune.training.sizing.memory import Layout, State
from mixtune.training.sizing.tracing import Peaks


def state(layout: Layout, accumulates: bool) -> State:
    shape, trained = layout.shape, layout.shape.trainable
    shards = layout.backend.shard_size or layout.processes
    share = (not (layout.backend.offload and layout.on_gpu)) / shards
    layer, head = layout.gathered(shape.layer), layout.gathered(shape.head) * (not shape.tied)
    # An untied embedding and head are gathered only for their turn. The rest stays whole throughout.
    root = layout.gathered(shape.outside_layers) - (head + layout.gathered(shape.embedding)) * (
        not shape.tied
    )
    # A layer runs while the next is gathered, and while the gradients before its own are reduced in fp32.
    running = root + 2 * layer + layout.widened + layout.width * shape.layer.trainable
    reducing = 4 * max(shape.layer.trainable, shape.head.trainable * (not shape.tied))
    buffers = Peaks(
        forward=root + max(2 * head, layer),  # The last all-gather's output is still held.
        head=root + head + layer,
        layers=running + reducing,
        end=max(running + 4 * shape.layer.trainable, 4 * shape.embedding.trainable * (1 + share)),
    )
    kept = (4 * trained + layout.frozen, 4 * trained, layout.moments)
    offloaded = 0 if share else sum(kept) / shards
    return State(kept[0] * share, kept[1] * share, kept[2] * share, buffers, offloaded=offloaded)
