"""What a run would train on and what it would need: shown to the user, and kept in plan.json."""
