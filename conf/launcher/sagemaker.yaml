kind: sagemaker  # run each job as a SageMaker training job, and bring its folder back
