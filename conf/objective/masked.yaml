kind: masked  # fill in hidden tokens, as BERT and XLM-R do
