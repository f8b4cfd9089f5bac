kind: server  # on an OpenAI-compatible server
