kind: seq2seq  # write the response to a prompt, as T5 and BART do
