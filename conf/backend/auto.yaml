kind: auto  # chosen from the devices and the memory estimate
