"""What the ranks agree on before they wrap the model."""

import dataclasses
import os

from mixtune.config.ranks import BackendConfig
from mixtune.config.training import Train
from mixtune.launch.world import World
from mixtune.training.sizing import advice
from mixtune.training.sizing.activations import Blueprint
from mixtune.training.sizing.budget import Budget, Choice, Device
from mixtune.training.sizing.shape import GB


def choose(model: Blueprint, train: Train, backend: BackendConfig, precision: str, world: World) -> Choice:
    """A collective. Rank 0 chooses for the smallest of the devices, and warns if that may be too small."""
    local = Device.of(world.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    device = min(world.gather(local), key=lambda d: d.memory)
    choice = None
    if world.is_main:
        if train.precision == "auto":  # The model failed the trial of any faster one, so none is advised.
            device = dataclasses.replace(device, fastest=precision)
        budget = Budget(model, train, backend, world.size, device)
        choice = budget.choose()
        if backend.device:
            world.notice(
                f"backend.device={backend.device} is only for task=plan. This training is sized for the "
                f"device that it runs on: {device.name}, with {device.memory / GB:.1f} GB."
            )
        if caveat := budget.usage(choice.backend).caveat:
            world.notice(caveat)
        if not choice.fits:
            remedies = advice.describe(advice.advise(budget))
            world.notice(f"a device may need {choice.memory.total / GB:.1f} GB. {remedies}")
    return world.gather(choice)[0]  # type: ignore[return-value]
