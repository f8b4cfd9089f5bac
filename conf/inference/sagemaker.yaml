kind: sagemaker  # on SageMaker Batch Transform
