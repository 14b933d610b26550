"""Other libraries' ways into cann_bench."""
