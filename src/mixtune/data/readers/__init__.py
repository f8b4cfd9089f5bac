"""From files, the hub and the user's functions to chunks of records."""
