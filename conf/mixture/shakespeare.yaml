# Shakespeare's spoken lines, from the char-rnn project's tiny_shakespeare (public-domain text).
sources:
  plays:                                   # one example a line; blank lines are skipped
    path: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a/data/tinyshakespeare/input.txt  # or your copy
    filter: {text: {matches: '[^:\s]\s*$'}}  # drop speakers' names, which end in a colon
