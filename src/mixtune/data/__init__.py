"""Files, hubs and streams -> examples -> token shards -> packed rows."""
