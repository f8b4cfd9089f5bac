from mixtune.training.sizing.memory import Layout, State
from mixtune.training.sizing.tracing import Peaks


def state(layout: Layout, accumulates: bool) -> State:
    trained = 4 * layout.shape.trainable
    return State(trained + layout.frozen, trained, layout.moments, Peaks(*[layout.widened] * 4))
