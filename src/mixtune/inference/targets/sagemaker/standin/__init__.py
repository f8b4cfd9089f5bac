"""A stand-in for S3 and SageMaker Batch Transform, on loopback."""
