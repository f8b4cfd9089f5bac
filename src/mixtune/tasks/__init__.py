"""What each task does, stage by stage. Wiring only."""
