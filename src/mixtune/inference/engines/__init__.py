"""An engine turns token ids into replies, on this machine."""
