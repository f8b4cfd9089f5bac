"""The target that runs on SageMaker Batch Transform, and a stand-in for that service."""
