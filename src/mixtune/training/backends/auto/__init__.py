"""Chosen from the devices and the memory estimate, in `sizing/budget.py`."""

from dataclasses import dataclass

from mixtune.config.ranks import SharesRows


@dataclass
class AutoConfig(SharesRows):
    is_default = True
    needs_process_group = False
