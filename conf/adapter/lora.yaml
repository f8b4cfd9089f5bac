kind: lora  # train a low-rank update; exported merged and as an adapter
