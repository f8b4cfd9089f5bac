"""The typed schema, its checks, and its composition by Hydra."""
