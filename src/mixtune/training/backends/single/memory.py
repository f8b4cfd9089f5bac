from mixtune.training.sizing.memory import Layout, State
from mixtune.training.sizing.tracing import Peaks


def state(layout: Layout, accumulates: bool) -> State:
    trained = 4 * layout.shape.trainable
    lent = layout.width * layout.shape.trainable if layout.width < 4 else 0
    return State(trained + layout.frozen, trained, layout.moments, Peaks(*[layout.widened] * 4), lent=lent)
