kind: grpo  # sample several replies to each prompt, and favour those with a higher reward
